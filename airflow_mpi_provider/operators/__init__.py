"""One operator per kind of job."""
