"""Checks of our results against eager. Private: `python -m triton_ops check` is the way in."""
