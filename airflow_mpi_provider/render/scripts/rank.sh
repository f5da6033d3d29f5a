#!/bin/sh
# rank.sh PROGRAM...: runs one rank, and says so if it fails.
. /etc/airflow-mpi/common.sh
PATH=${PATH#"$am_home/bin:"}
# MPI starts a rank in the lead's folder, which another image may not share.
if [ -n "$am_own_folder" ] && [ -e "$am_run/environment" ]; then cd "$(. "$am_run/environment" && pwd)"; fi
[ ! -s "$am_run/odd" ] || eval "set -- env $(cat "$am_run/odd") \"\$@\""

# mpirun forwards these to the whole process group; they are meant for the program.
trap : USR1 USR2
(exec "$@")
am_code=$?

# If this rank ended now, mpirun would kill those that are still saving their state.
while [ -e "$am_run/stopping" ]; do sleep 1; done

[ "$am_code" != 0 ] || exit 0
read -r am_host </proc/sys/kernel/hostname
echo "${am_control}rank-exit ${OMPI_COMM_WORLD_RANK:-$PMI_RANK} $am_host $am_code" >&2
# Die of the same signal as the program, so that mpirun reports it. 145 to 151 would not end this shell.
if [ "$am_code" -gt 128 ] && [ "$am_code" -lt 144 ]; then
    trap - USR1 USR2
    ulimit -c 0
    kill "-$((am_code - 128))" $$
fi
exit "$am_code"
