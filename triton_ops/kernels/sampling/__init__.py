"""Filtering logits and drawing from them, without a sort."""
