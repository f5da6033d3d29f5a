"""A job's output as lines, rank tags, results and metrics. No I/O."""
