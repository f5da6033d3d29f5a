"""Sensors that follow a job started elsewhere."""
