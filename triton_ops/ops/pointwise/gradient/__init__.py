"""Derivatives of pointwise ops, each traced into one kernel."""
