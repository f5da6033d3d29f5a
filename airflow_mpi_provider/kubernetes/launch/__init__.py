"""Carrying out a launch plan on Kubernetes: the pods' commands and variables, and the agent's settings."""
