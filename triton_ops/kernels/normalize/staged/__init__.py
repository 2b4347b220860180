"""Normalizes in three launches, which read the input twice."""
