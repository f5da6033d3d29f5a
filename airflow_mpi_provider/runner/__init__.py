"""Start, supervise and stop a job, the same way for every caller."""
