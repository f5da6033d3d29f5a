"""From a task's parameters or a job file to a spec."""
