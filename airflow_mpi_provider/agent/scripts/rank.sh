#!/bin/sh
# rank.sh [PROGRAM...]: runs one rank, by default of the job's program, and says where, and if it fails.
. /etc/airflow-mpi/common.sh
PATH=${PATH#"$am_home/bin:"}
am_rank=${AIRFLOW_MPI_RANK:-${OMPI_COMM_WORLD_RANK:-$PMI_RANK}} am_under_mpirun=1
[ -z "${AIRFLOW_MPI_RANK-}" ] || am_under_mpirun=
unset AIRFLOW_MPI_RANK
if [ $# = 0 ]; then
    eval "set -- $am_program"
    # MPI starts a rank in the lead's folder, which another image may not share.
    if [ -n "$am_own_folder" ] && [ -e "$am_run/environment" ]; then cd "$(. "$am_run/environment" && pwd)"; fi
elif ! command -v "$1" >/dev/null && [ -x "./$1" ]; then
    am_word=./$1 # mpirun looks in the current folder too.
    shift
    set -- "$am_word" "$@"
fi
[ ! -s "$am_run/odd" ] || eval "set -- env $(cat "$am_run/odd") \"\$@\""
[ ! -t 1 ] || [ "${PYTHONUNBUFFERED-}" != airflow-mpi ] || unset PYTHONUNBUFFERED
[ ! -e "$am_run/agent" ] || export PYTHONFAULTHANDLER="${PYTHONFAULTHANDLER-1}"

# These come to the whole process group, and are meant for the program.
trap : USR1 USR2
[ -n "$am_under_mpirun" ] || trap : TERM INT

# What agent/rank.py does, as far as a shell can. See `for_mpirun` in agent/lines.py.
tagged() {
    trap '' TERM USR1 USR2
    am_filler=$(printf '\026')
    am_end=$am_filler$am_filler$am_filler$am_filler
    LC_ALL=C exec stdbuf -oL sed -e 's/\r*$//;s/.*\r//' -e "s/]</]$am_filler</g" -e "s/^/[rank $am_rank] /" \
        -e "s/\$/$am_end$am_end$am_end/"
}

read -r am_host </proc/sys/kernel/hostname
if [ -s "$am_run/python" ] && [ -z "$am_raw_output" ]; then
    (exec_agent rank "$am_rank" "$am_run" "$@")
    am_code=$?
else
    echo "${am_control}rank-start $am_rank $am_host" >&2
    am_lines=$am_run/lines.$$
    if [ -z "$am_raw_output" ] && command -v stdbuf >/dev/null && mkfifo "$am_lines" 2>/dev/null; then
        (tagged <"$am_lines") &
        # Its C library would have written line by line to the terminal that it now lacks.
        [ ! -t 1 ] || { export PYTHONUNBUFFERED="${PYTHONUNBUFFERED-1}" && set -- stdbuf -oL "$@"; }
        (exec "$@" >"$am_lines" 2>&1)
        am_code=$?
        rm -f "$am_lines"
        # mpirun may kill what is left of a rank. A process that the program left behind can keep the pipe open.
        am_tries=0
        while running $! && [ $((am_tries += 1)) -le 40 ]; do nap 0.05; done
    else
        (exec "$@")
        am_code=$?
    fi
    [ "$am_code" = 0 ] || [ -e "$am_run/stopping" ] || echo "${am_control}rank-exit $am_rank $am_host $am_code" >&2
fi

# If this rank ended now, mpirun would kill those that are still saving their state.
while [ -n "$am_under_mpirun" ] && [ -e "$am_run/stopping" ]; do sleep 1; done

[ "$am_code" != 0 ] || exit 0
[ -z "$am_program" ] || tell "$am_run/events" failed
# Hydra lets the other ranks wait for ever for one that failed before it introduced itself.
if [ -n "${PMI_FD-}" ]; then
    # Our last lines must get there first. dash knows only descriptors of one digit.
    [ -e "$am_run/agent" ] || nap 0.3
    "$(command -v bash || echo sh)" -c "exec <&$PMI_FD >&$PMI_FD
        echo cmd=init pmi_version=1 pmi_subversion=1 && read -r reply && echo cmd=abort exitcode=$am_code" 2>/dev/null
fi
# Die of the same signal as the program, so that a launcher reports it. 145 to 151 would not end this shell.
if [ "$am_code" -gt 128 ] && [ "$am_code" -lt 144 ]; then
    trap - USR1 USR2 TERM INT
    ulimit -c 0
    kill "-$((am_code - 128))" $$
fi
exit "$am_code"
