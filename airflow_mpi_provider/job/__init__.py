"""A job as a value: its parameters in `spec`, and the forms that outlive a process in `stored`."""
