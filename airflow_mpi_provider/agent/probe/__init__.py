"""What runs inside the program's own Python processes. `system.probe_folder` puts it on their path.

These modules import only what Python has loaded by the time that it starts a program. Any other import would
delay the program, and could take the place of one of the program's own modules.
"""

PROBE_VARIABLE = "AIRFLOW_MPI_PROBE"
"""The id of the wrapper above a process, and then that of the nearest process with a probe, if any."""
LAUNCH_VARIABLE = "AIRFLOW_MPI_LAUNCH"
"""The fields of a `launchers._Place`, with spaces between them, or else `UNDECIDED`."""
UNDECIDED = "undecided"
"""The command runs once for each rank, unless the lead finds that it starts a launcher."""


def is_library(path: str) -> bool:
    """Whether this source file is not the user's own."""
    return (
        "-packages/" in path
        or "/lib/python3" in path
        or "/airflow_mpi_probe/" in path
        or path.startswith(("<frozen", "/etc/airflow-mpi"))
    )


def valid_text(text: str) -> str:
    """A name can hold surrogates, which would make the agent's events invalid JSON."""
    return text.encode(errors="backslashreplace").decode()
