"""A Kubernetes client: logins, requests, discovery and watches. It knows nothing of jobs."""
