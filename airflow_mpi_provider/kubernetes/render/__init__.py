"""Spec to manifests. No I/O."""
