"""The fusions that people who write their own models ask for by name."""
