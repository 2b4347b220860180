"""The pointwise ops. `entries.py` says how one is stated."""
