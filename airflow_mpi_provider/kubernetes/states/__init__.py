"""What the states of a job's pods and objects mean, and what to clean. No I/O."""
