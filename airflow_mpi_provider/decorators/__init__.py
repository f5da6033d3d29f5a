"""``@task.mpi`` and ``@task.pytorch``: a Python function as the program of a job."""
