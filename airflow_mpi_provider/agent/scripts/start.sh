# start.sh lead|worker PROGRAM...: the first process of a main container. Runs `setup`, then the role's script.
. "${0%/*}/common.sh"
am_role=$1
shift
# The folder outlives a container that the kubelet restarts.
rm -rf "${am_run:?}"/*
[ "$am_role" = worker ] || { exec 2>&1; echo "${am_control}begin"; }
# events.sh runs for as long as this pipe is open.
if [ "$am_role" = lead ] && [ -n "$am_events" ]; then
    mkfifo "$am_run/new" && exec 9<>"$am_run/new" && mv "$am_run/new" "$am_run/doorbell"
fi
# The agent writes the hostfile again when pods have been replaced, so the pod has a copy of its own.
[ ! -d "$am_home-hosts" ] || cp "$am_home-hosts"/* /etc/mpi/
export PYTHONUNBUFFERED="${PYTHONUNBUFFERED-airflow-mpi}"
# Kubernetes allows names such as a.b, which dash does not pass on. Each rank gets them back.
(umask 077 && sed -z '/^[A-Za-z_][A-Za-z0-9_]*=/d' "/proc/$$/environ" >"$am_run/other-variables") 2>/dev/null
# MPI needs a folder that it can write to, and PyTorch a name for its user.
[ -w "${TMPDIR:-/tmp}" ] || { export TMPDIR="$am_run/tmp" && mkdir "$TMPDIR"; }
[ -n "${USER-}" ] || id -un >/dev/null 2>&1 || export USER="$(id -u)"

for am_name in $am_pythons; do
    am_found=$(PATH=$am_path && command -v "$am_name") || continue
    # A Python on a volume may be in some of the job's pods only.
    for am_mount in $am_mounts; do case $am_found in "$am_mount"/*) continue 2 ;; esac; done
    # It prints its own path, since a shim could choose another Python once `setup` has run.
    "$am_found" -I -S "$am_home/prepare.py" runs-agent >"$am_run/python" 2>/dev/null && break
done
if [ ! -s "$am_run/python" ]; then
    [ -z "$am_needs_agent" ] || die "no Python 3.8 or later in the image, which the agent needs"
elif [ -n "$am_may_dial" ] && ! grep -qs -e "-worker\.$am_namespace\.svc" "${AIRFLOW_MPI_HOSTFILE:-/dev/null}"; then
    # The workers dial the lead. They cannot where the hostfile shows a controller that gives the lead no name.
    : >"$am_run/dials"
fi

if [ -z "$am_setup${AIRFLOW_MPI_REQUIREMENTS-}$am_code_folder" ]; then launch /bin/sh "$am_home/$am_role.sh" "$@"; fi
# The arguments go by a file, because scripts that `setup` sources would take them for their own.
[ -z "$am_setup${AIRFLOW_MPI_REQUIREMENTS-}" ] || echo "${am_control}fold Set-up"
printf 'echo %sfold\n: >%s/set-up\nexec /bin/sh' "$am_control" "$am_run" >"$am_run/next"
for am_word in "$am_home/$am_role.sh" "$@"; do printf ' %s' "$(quoted "$am_word")"; done >>"$am_run/next"
trap 'if [ -e "$am_run/set-up" ]; then kill -TERM $!; else ending terminated; exit 143; fi' TERM
launch "$(PATH=$am_path:$PATH && command -v "$am_shell" || echo "$am_shell")" -ec "$am_setup
am_home=$am_home; . $am_home/prepare.sh; exec /bin/sh $am_run/next" setup 9>&- &
# A signal ends the wait, but not the child.
while wait $!; am_code=$?; [ -e "/proc/$!" ]; do :; done
[ ! -e "$am_run/set-up" ] || exit "$am_code"

echo "${am_control}fold"
say "setup ended with exit code $am_code, so the program was not started"
# After these codes the pod's Job would make another pod.
[ -z "$am_renumbers" ] || case $am_role$am_code in *121 | worker128 | worker137 | worker143 | worker255) am_code=1 ;; esac
# containerd needs time to read the log.
[ "$am_role" = lead ] || { sleep 1; exit $((am_code ? am_code : 1)); }
# The workers still have to hear of it.
echo $((am_code ? am_code : 1)) >"$am_run/setup-failed"
launch /bin/sh "$am_home/lead.sh"
