"""Jobs on Kubernetes: the client, the objects to create, and what the states of those objects mean."""
