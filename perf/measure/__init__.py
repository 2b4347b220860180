"""Measurements other than the device time of a workload."""
