"""Triton code and its launch. Nothing here knows of torch.library."""
