"""Checking and rendering tasks before any run, with no cluster and no database."""
