"""These programs import libraries that only their image has."""

collect_ignore_glob = ["*.py"]
