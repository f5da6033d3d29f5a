"""The Kubernetes back end: a small HTTP client, shared watches and the objects' life."""
