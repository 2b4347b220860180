"""The pointwise ops. `base/declare.py` says how one is declared."""
