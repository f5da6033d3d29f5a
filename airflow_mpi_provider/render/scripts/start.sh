# start.sh ROLE-SCRIPT PROGRAM...: the first process of a main container. Runs `setup`, then the role's script.
#
# Until the environment has been saved, every variable starts with am_: assigning to one that the user
# has exported would change what the program sees.
. /etc/airflow-mpi/common.sh

am_script=$am_home/$1.sh
[ "$1" = worker ] || {
    exec 2>&1
    echo "${am_control}begin"
}
shift
export PYTHONUNBUFFERED="${PYTHONUNBUFFERED-airflow-mpi}"
# The folder outlives a container that the kubelet restarts.
rm -rf "${am_run:?}"/*
save_odd_variables
[ -n "$am_setup" ] || exec sh "$am_script" "$@"

# The arguments go by a file, because scripts that `setup` sources would take them for their own.
{
    printf ': >%s/set-up\nexec sh' "$am_run"
    for am_word in "$am_script" "$@"; do printf ' %s' "$(quoted "$am_word")"; done
} >"$am_run/next"

on_term() {
    am_stopped=1
    if [ -e "$am_run/set-up" ]; then
        kill -TERM "$am_child" 2>/dev/null
    else
        last_words terminated
        exit 143
    fi
}
trap on_term TERM
"$am_shell" -ec "$am_setup
exec sh $am_run/next" setup &
am_child=$!
while am_stopped=; wait "$am_child"; am_code=$?; [ -n "$am_stopped" ] && running "$am_child"; do :; done
[ -z "$am_stopped" ] || am_code=143
[ ! -e "$am_run/set-up" ] || exit "$am_code"

say "setup ended with exit code $am_code, so the program was not started"
[ "$am_code" != 0 ] || am_code=1
# The other pods still have to hear of it.
[ "$am_script" != "$am_home/worker.sh" ] || exit "$am_code"
: >"$am_run/doomed"
exec sh "$am_script" sh -c "exit $am_code"
