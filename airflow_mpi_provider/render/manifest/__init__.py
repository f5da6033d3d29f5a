"""An existing manifest as a plan: as it was written where its version is served, and else rebuilt."""
