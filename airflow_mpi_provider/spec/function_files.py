"""The files with which the job of ``@task.mpi`` or ``@task.pytorch`` calls its function."""

_FOLDER = "/airflow-mpi-task"
PROGRAM = f"{_FOLDER}/on_rank.py"
CALL = f"{_FOLDER}/call.json"
"""The function's source and its arguments."""
PLACE = f"{_FOLDER}/place.json"
"""The function's file, and how many lines come before its source there."""
COMMAND = ("python3", PROGRAM)
