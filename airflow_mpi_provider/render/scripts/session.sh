# session.sh COMMAND: runs the lead's command with this container's environment and folder, which sshd discards.

# Without the file, this container was not started by worker.sh or is still in `setup`.
if [ -e /run/airflow-mpi/environment ]; then
    . /run/airflow-mpi/environment
elif [ -e /run/airflow-mpi/next ]; then
    echo "setup is still running" >&2
    exit 1
fi
exec sh -c "$1"
