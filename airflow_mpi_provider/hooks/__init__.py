"""`TrainingJobHook`."""
