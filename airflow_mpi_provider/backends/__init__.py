"""Kubernetes and local processes behind one small async protocol."""
