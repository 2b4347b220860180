"""`check`, `bench` and `info`."""
