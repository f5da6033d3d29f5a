"""The agent's work on the volume of ``checkpoints``. Only a job with that parameter imports this package."""
