"""Users' Kubeflow manifests: reading them, and running them without their own controller."""
