"""Runs ops on DTensors."""
