# session.sh COMMAND [ADDRESS]: runs the command of the caller at that address, with this container's environment
# and folder, which sshd discards.
am_caller=${2-${SSH_CLIENT%% *}}

# Hydra's proxies would look the caller's name up, once. They take no IPv6 address in its place.
case $am_caller in
"" | 127.* | *:*) ;;
*) case $1 in *hydra_*proxy*)
    set -- "$(printf '%s\n' "$1" | sed -E "s/(--control-port|--upstream-host) [^ :]+/\1 $am_caller/")" ;;
    esac ;;
esac

# Without the file, this container was not started by worker.sh or is still in `setup`.
if [ -e /run/airflow-mpi/environment ]; then
    . /run/airflow-mpi/environment
elif [ -e /run/airflow-mpi/next ]; then
    echo "setup is still running" >&2
    exit 1
fi
exec sh -c "$1"
