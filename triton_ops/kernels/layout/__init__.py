"""Kernels that copy regions: cat, stack, flip, roll and pad."""
