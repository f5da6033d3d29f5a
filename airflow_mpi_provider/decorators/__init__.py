"""``@task.mpi``: a Python function as the program of an MPI job."""
