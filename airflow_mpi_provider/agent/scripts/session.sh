# session.sh COMMAND: runs the lead's command with this container's environment and folder, which sshd discards.
if [ -e /run/airflow-mpi/environment ]; then
    . /run/airflow-mpi/environment
    IFS= read -r am_folder </run/airflow-mpi/folder && cd "$am_folder"
elif [ -e /run/airflow-mpi/next ]; then
    echo "setup is still running" >&2
    exit 1
fi
exec /bin/sh -c "$1"
