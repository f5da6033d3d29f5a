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
# MPI needs a folder that it can write to, and PyTorch a name for its user.
[ -w "${TMPDIR:-/tmp}" ] || { export TMPDIR="$am_run/tmp" && mkdir "$TMPDIR"; }
[ -n "${USER-}" ] || id -un >/dev/null 2>&1 || export USER="$(id -u)"

# All pods of a job that has the choice have one image, and so choose alike.
[ -z "$am_transport" ] || find_python >"$am_run/python"
am_chosen=$am_transport
if [ -z "$am_may_use_agent" ]; then
    :
elif [ ! -s "$am_run/python" ]; then
    [ "$am_transport" != agent ] || die "no Python 3.8 or later in the image, which the agent needs"
    am_chosen="$am_transport, since the image has no Python 3.8 or later"
elif [ "$am_transport" != agent ] && grep -q -e "-worker\.$am_namespace\.svc" "${AIRFLOW_MPI_HOSTFILE:-/dev/null}"; then
    am_chosen="$am_transport, since this controller gives the launcher no name"
else
    : >"$am_run/agent"
    # Open MPI gets a copy of our ssh, since only a file's owner can lease it: see agent/ssh_lease.py.
    am_ssh=$am_run/bin/ssh
    if mkdir "$am_run/bin" && cp "$am_home/bin/ssh" "$am_ssh" && [ -x "$am_ssh" ]; then
        [ "${OMPI_MCA_plm_rsh_agent-}" != "$am_home/bin/ssh" ] || export OMPI_MCA_plm_rsh_agent="$am_ssh"
        [ "${PRTE_MCA_plm_ssh_agent-}" != "$am_home/bin/ssh" ] || export PRTE_MCA_plm_ssh_agent="$am_ssh"
    fi
    am_chosen=agent
fi
[ -z "$am_chosen" ] || [ "$am_script" = "$am_home/worker.sh" ] || echo "${am_control}transport $am_chosen"

am_prepare="am_run=$am_run am_code_script=$(quoted "$am_code_script") am_code_links=$am_code_links; . $am_home/prepare.sh"
if [ -n "$am_setup${AIRFLOW_MPI_REQUIREMENTS-}" ]; then
    am_setup="$am_setup
am_code=$(quoted "$am_code_folder") $am_prepare"
else
    am_code=$am_code_folder
    . "$am_home/prepare.sh"
fi
[ -n "$am_setup" ] || exec sh "$am_script" "$@"
echo "${am_control}fold Set-up"

# The arguments go by a file, because scripts that `setup` sources would take them for their own.
{
    printf 'echo %sfold\n: >%s/set-up\nexec sh' "$am_control" "$am_run"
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

echo "${am_control}fold"
say "setup ended with exit code $am_code, so the program was not started"
[ "$am_code" != 0 ] || am_code=1
# The other pods still have to hear of it.
[ "$am_script" != "$am_home/worker.sh" ] || exit "$am_code"
: >"$am_run/doomed"
exec sh "$am_script" sh -c "exit $am_code"
