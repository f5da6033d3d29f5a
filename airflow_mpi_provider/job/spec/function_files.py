"""The files with which the job of ``@task.mpi`` or ``@task.pytorch`` calls its function."""

_FOLDER = "/airflow-mpi-task"
PROGRAM = f"{_FOLDER}/on_rank.py"
CALL = f"{_FOLDER}/call.json"
"""The function's source and its arguments."""
PLACE = f"{_FOLDER}/place.json"
"""The function's file, how many lines come before its source there, and the paths of the other ``files``."""
COMMAND = ("python3", PROGRAM)
