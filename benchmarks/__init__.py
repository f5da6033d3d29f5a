"""Measurements against a real API server. See ``docs/performance.md``."""
