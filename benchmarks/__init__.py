"""Measurements against a real API server. See ``docs/verification.md``."""
