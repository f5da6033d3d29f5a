#!/bin/sh
# rank.sh [PROGRAM...]: what a launcher starts for each rank, by default of the job's program.
. "${0%/*}/common.sh"
am_path=${am_path#"$am_home/bin:"}
[ "$0" != "$am_home/torchrun_rank.sh" ] || launch_agent rank "$am_run" +torchrun "$@"
if [ $# = 0 ]; then
    # mpirun would drop an empty argument and split at a colon, so the program comes from the settings.
    eval "set -- $am_program"
    # MPI starts a rank in the lead's folder, which another image may not share.
    [ -z "$am_own_folder" ] || [ ! -e "$am_run/folder" ] || cd "$(cat "$am_run/folder")"
elif ! (PATH=$am_path && command -v "$1") >/dev/null && [ -x "./$1" ]; then
    am_word=./$1 && shift && set -- "$am_word" "$@" # mpirun looks in the current folder too.
fi
[ ! -S "$am_run/ranks.socket" ] || launch_agent rank "$am_run" "+mpirun${am_raw_output:+-with-output}" "$@"
[ -z "$am_raw_output" ] || launch "$@"

# No agent runs here, so mpirun carries the output. Open MPI 4 drops lines shorter than its tags, so they are padded.
am_who="${OMPI_COMM_WORLD_RANK:-$PMI_RANK} $(uname -n)" am_pad=$(printf '\026\026\026\026') am_lines=
! am_lines=$(command -v stdbuf) || set -- "$am_lines" -oL "$@"
echo "${am_control}rank-start $am_who" >&2
trap : USR1 USR2
{
    (export AIRFLOW_MPI_PROCESS="rank.$$." && launch "$@" 2>&1)
    echo $? >"$am_run/code.$$"
    # A process that the program has left behind may hold its output open.
    { sleep 5 && terminate "rank.$$."; } >/dev/null 2>&1 &
} | ${am_lines:+stdbuf -oL} sed -e 's/\r*$//;s/.*\r//' -e "s/]</]$am_pad</g" -e "s/\$/$am_pad$am_pad$am_pad/"
read -r am_code <"$am_run/code.$$"
# If this rank ended now, mpirun would kill those that are still saving their state.
while [ -e "$am_run/stopping" ]; do sleep 1; done
[ "$am_code" != 0 ] || exit 0
echo "${am_control}rank-exit $am_who $am_code" >&2
# Hydra lets the other ranks wait for ever for one that failed before it introduced itself.
[ -z "${PMI_FD-}" ] || "$(command -v bash || echo sh)" -c "sleep 1; exec <&$PMI_FD >&$PMI_FD
    echo cmd=init pmi_version=1 pmi_subversion=1 && read -r reply && echo cmd=abort exitcode=$am_code" 2>/dev/null
exit "$am_code"
