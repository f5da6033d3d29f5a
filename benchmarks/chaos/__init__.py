"""Runs jobs with known right outcomes while breaking things around them. See ``docs/verification.md``."""
