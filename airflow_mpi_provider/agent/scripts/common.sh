# Sourced by the other scripts. Our variables start with am_, so that none replaces one that the user has exported.
am_home=${am_home:-${0%/*}}
am_control=::airflow-mpi::
am_path=${PATH-}
PATH=/usr/bin:/bin:$am_path
. "$am_home/settings.sh"

say() { printf 'airflow-mpi: %s\n' "$*" >&2; }

# Sets the container's termination message. The first one stands.
ending() { [ -s "$am_termination_log" ] || [ ! -w "$am_termination_log" ] || printf '%s' "$*" >"$am_termination_log"; }

# A container's first process gets no signal that it does not handle, and would stay for its whole grace period.
[ $$ != 1 ] || trap 'ending terminated; exit 143' TERM

die() { say "$*"; ending "$*"; exit 1; }

# These replace this shell with a program, which gets the user's PATH in place of ours.
launch() { PATH=$am_path && exec "$@"; }
launch_agent() { launch "$(cat "$am_run/python")" -I -S "$am_home/agent.zip" "$@"; }

# Not every sleep takes fractions.
nap() { sleep "$1" 2>/dev/null || sleep 1; }

# Prints its argument as one shell word.
quoted() { printf '%s\n' "$1" | sed -e "s/'/'\\\\''/g" -e "1s/^/'/" -e "\$s/\$/'/"; }

# Writes a line to a named pipe without waiting for a reader.
tell() { [ ! -p "$1" ] || echo "$2" 1<>"$1"; }

running() { grep -qs '^State:.[^Z]' "/proc/$1/status"; }

# Without the agent: sends SIGTERM to the processes whose AIRFLOW_MPI_PROCESS starts with $1, and waits for them.
terminate() {
    am_ids=$(grep -ls "AIRFLOW_MPI_PROCESS=$1" /proc/[0-9]*/environ | cut -d / -f 3)
    kill -TERM $am_ids 2>/dev/null
    for am_id in $am_ids; do while running "$am_id"; do nap 0.1; done; done
}
drain_ranks() { : >"$am_run/stopping" && terminate rank; }
