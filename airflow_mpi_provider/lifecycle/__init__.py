"""Snapshot and time to state, diagnosis and what to clean. No I/O."""
