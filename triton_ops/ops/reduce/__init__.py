"""Reductions over dims."""
