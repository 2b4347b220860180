"""Recorded calls: their file, and their replay."""
