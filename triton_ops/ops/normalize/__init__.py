"""Ops that rewrite each row from a reduction of it."""
