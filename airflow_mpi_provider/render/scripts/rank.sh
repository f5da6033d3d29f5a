#!/bin/sh
# Runs one rank of the job's program, and says where, and if it fails.
. /etc/airflow-mpi/common.sh
eval "set -- $am_program"
PATH=${PATH#"$am_home/bin:"}
# MPI starts a rank in the lead's folder, which another image may not share.
if [ -n "$am_own_folder" ] && [ -e "$am_run/environment" ]; then cd "$(. "$am_run/environment" && pwd)"; fi
[ ! -s "$am_run/odd" ] || eval "set -- env $(cat "$am_run/odd") \"\$@\""

read -r am_host </proc/sys/kernel/hostname
am_who="${OMPI_COMM_WORLD_RANK:-$PMI_RANK} $am_host"
echo "${am_control}rank-start $am_who" >&2

# mpirun tags and interleaves whatever pieces it reads, so a rank should write whole lines.
am_lines=
if [ -t 1 ]; then
    [ "${PYTHONUNBUFFERED-}" != airflow-mpi ] || unset PYTHONUNBUFFERED
elif echo | grep -aq --line-buffered '' 2>/dev/null && mkfifo "$am_run/lines.$$" 2>/dev/null; then
    am_lines=$am_run/lines.$$
    (trap '' TERM USR1 USR2 && LC_ALL=C exec grep -a --line-buffered '' <"$am_lines") &
fi

# mpirun forwards these to the whole process group; they are meant for the program.
trap : USR1 USR2
if [ -n "$am_lines" ]; then (exec "$@" >"$am_lines"); else (exec "$@"); fi
am_code=$?
if [ -n "$am_lines" ]; then
    rm -f "$am_lines"
    # mpirun may kill what is left of a rank. A process that the program left behind can keep the pipe open.
    am_tries=0
    while running $! && [ $((am_tries += 1)) -le 40 ]; do nap 0.05; done
fi

# If this rank ended now, mpirun would kill those that are still saving their state.
while [ -e "$am_run/stopping" ]; do sleep 1; done

[ "$am_code" != 0 ] || exit 0
echo "${am_control}rank-exit $am_who $am_code" >&2
tell "$am_run/events" failed
# Hydra lets the other ranks wait for ever for one that failed before it introduced itself.
if [ -n "${PMI_FD-}" ]; then
    # Our last lines must get there first. dash knows only descriptors of one digit.
    nap 0.3
    "$(command -v bash || echo sh)" -c "exec <&$PMI_FD >&$PMI_FD
        echo cmd=init pmi_version=1 pmi_subversion=1 && read -r reply && echo cmd=abort exitcode=$am_code" 2>/dev/null
fi
# Die of the same signal as the program, so that mpirun reports it. 145 to 151 would not end this shell.
if [ "$am_code" -gt 128 ] && [ "$am_code" -lt 144 ]; then
    trap - USR1 USR2
    ulimit -c 0
    kill "-$((am_code - 128))" $$
fi
exit "$am_code"
