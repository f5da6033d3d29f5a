"""Times another revision and this checkout side by side. See ``docs/verification.md``."""
