"""Ops that select or scatter elements."""
