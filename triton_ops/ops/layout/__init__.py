"""Ops that rearrange tensors."""
