#!/bin/sh
# torchrun starts each rank with this in place of Python, so that the agent sees the rank's output and exit.
am_python=$(tr '\0' '\n' <"/proc/$PPID/cmdline" | head -n 1)
unset PYTHON_EXEC
AIRFLOW_MPI_RANK=$RANK exec /etc/airflow-mpi/rank.sh "$am_python" "$@"
