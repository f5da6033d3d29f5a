# Sourced by the other scripts: the job's settings, and the functions that they share.
am_home=/etc/airflow-mpi
am_run=/run/airflow-mpi
am_control=::airflow-mpi::
. $am_home/settings.sh

say() { printf 'airflow-mpi: %s\n' "$*" >&2; }

die() {
    say "$*"
    last_words "$*"
    exit 1
}

# Sets the container's termination message. The first one stands.
last_words() {
    [ -s /dev/termination-log ] || [ ! -w /dev/termination-log ] || printf '%s' "$*" >/dev/termination-log
}

# Prints the path of a Python that can run the agent, if the image has one.
find_python() {
    for am_name in python3 python /usr/bin/python3 /opt/conda/bin/python3 /usr/libexec/platform-python; do
        am_path=$(command -v "$am_name") || continue
        # One on a volume may be in some of the job's pods only.
        for am_mount in $am_mounts; do
            case $am_path in "$am_mount"/*) continue 2 ;; esac
        done
        # Past a shim, which could choose another Python once `setup` has run.
        "$am_path" -I -S -c 'import sys, _ssl, termios, zlib; sys.version_info < (3, 8) and sys.exit(1)
print(sys.executable)' 2>/dev/null && return
    done
}

# Replaces this shell with one of the agent's programs.
exec_agent() {
    read -r am_python <"$am_run/python"
    exec "$am_python" -I -S "$am_home/agent.zip" "$@"
}

# Not every sleep takes fractions.
nap() { sleep "$1" 2>/dev/null || sleep 1; }

# Prints its argument as one shell word.
quoted() {
    am_rest=$1
    printf "'"
    while [ "${am_rest#*\'}" != "$am_rest" ]; do
        printf "%s'\\\\''" "${am_rest%%\'*}"
        am_rest=${am_rest#*\'}
    done
    printf "%s'" "$am_rest"
}

# Writes a script that gives a new shell this one's environment and folder. From here on, any name may be assigned.
save_environment() {
    (umask 077 && { export -p && echo "cd $(quoted "$PWD")"; } >"$am_run/environment")
}

# Kubernetes allows names such as a.b, which dash does not pass on. rank.sh puts them back.
save_odd_variables() {
    sed -zn "/^[A-Za-z_][A-Za-z0-9_]*=/!{s/'/'\\\\''/g;s/.*/'&' /;p}" "/proc/$$/environ" 2>/dev/null |
        tr -d '\0' >"$am_run/odd"
}

# Events are lines in a pipe, which a role's script reads from descriptor 3. There is a `tick` every second.
open_events() {
    mkfifo "$am_run/events"
    exec 3<>"$am_run/events"
    while sleep 1; do echo tick; done >&3 2>/dev/null &
    trap 'echo term >&3' TERM
}

# wait_for_listing SERVICE PODS SECONDS: returns when DNS lists that many pods for the Service, or the time is up.
# It leaves their number in am_found.
wait_for_listing() {
    am_since=$(date +%s)
    while am_now=$(date +%s) && [ $((am_now - am_since)) -lt "$3" ]; do
        am_found=$(getent ahosts "_n$((am_now % am_listings))._udp.$1" | grep -c STREAM)
        [ "$am_found" -lt "$2" ] || return 0
        while [ "$(date +%s)" = "$am_now" ]; do nap 0.1; done
    done
}

# Returns when DNS lists all the job's pods, so that no "no such name" gets cached: see render/dns.py.
wait_for_names() {
    [ -n "$am_listed" ] && command -v getent >/dev/null || return 0
    wait_for_listing "$am_domain" "$am_listed" 10
    # A server that never lists this very pod lacks such names.
    [ "$am_found" != 0 ] || return 0
    [ "$am_found" -ge "$am_listed" ] || wait_for_listing "$am_domain" "$am_listed" $((am_listing_limit - 10))
    [ -z "$am_lead_service" ] || wait_for_listing "$am_lead_service" 1 "$am_lead_service_limit"
}

# Writes a line to a named pipe without waiting for a reader.
tell() { [ ! -p "$1" ] || echo "$2" 1<>"$1"; }

running() {
    read -r am_stat 2>/dev/null <"/proc/$1/stat" || return
    case ${am_stat##*) } in Z*) return 1 ;; esac
}

# Prints the ids of the processes below $1 that run the user's program; $2 is `yes` if $1 itself does.
#
# A shell does not pass signals on, so its children count too. Other programs' children do not: a data
# loader that died first would take its parent down before that had saved anything.
programs_below() {
    family=
    for file in /proc/[0-9]*/stat; do
        read -r stat 2>/dev/null <"$file" || continue
        rest=${stat##*) ? }
        family="$family ${rest%% *}:${stat%% *}"
    done
    descend "$1" "$2"
}

descend() {
    read -r name 2>/dev/null <"/proc/$1/comm" || return 0
    if [ "$name" = rank.sh ] || [ "$name" = rank.py ]; then
        set -- "$1" yes
    elif [ "$2" = yes ] || grep -qs -e _COMM_WORLD_RANK= -e PMI_RANK= -e LOCAL_RANK= "/proc/$1/environ"; then
        echo "$1"
        case $name in sh | dash | bash | ash | ksh | zsh | *.sh) set -- "$1" yes ;; *) return 0 ;; esac
    fi
    for pair in $family; do
        [ "${pair%:*}" != "$1" ] || descend "${pair#*:}" "$2"
    done
}

# Sends SIGTERM to the given processes, and returns when they have ended.
terminate() {
    [ $# = 0 ] || kill -TERM "$@" 2>/dev/null
    for pid; do
        while running "$pid"; do nap 0.1; done
    done
}

# Terminates this container's ranks, behind MPI's back: mpirun would kill them a second after its own SIGTERM.
drain_ranks() {
    : >"$am_run/stopping"
    read -r top <"$am_run/top"
    terminate $(programs_below "$top" no)
}

# Prints the ids of MPI's daemons in this container, if none of them has a rank left.
idle_daemons() {
    cat /proc/[0-9]*/stat 2>/dev/null | sed -n 's/^\([0-9]*\) (\(.*\)) [^Z] \([0-9]*\) .*/\1 \3 \2/p' | {
        daemons= parents=
        while read -r pid parent name; do
            case $name in
            orted | prted | orterun | prterun | prte | mpirun* | mpiexec* | *pmi_proxy) daemons="$daemons $pid" ;;
            ssh | kubectl) ;;
            *) parents="$parents $parent " ;;
            esac
        done
        for pid in $daemons; do
            case $parents in *" $pid "*) exit ;; esac
        done
        echo $daemons
    }
}

# Prints the ids of orphans that have the environment of one of this job's ranks, and hold a rank's output open:
# a terminal, rank.sh's pipe, or a pipe of one of the given daemons. Hydra leaves those on other descriptors too.
leftovers() {
    pipes=$(for pid; do readlink "/proc/$pid/fd/"*; done | grep '^pipe:')
    for file in $(grep -ls -e _COMM_WORLD_RANK= -e PMI_RANK= /proc/[0-9]*/environ); do
        proc=${file%/*}
        grep -qsx 'PPid:.1' "$proc/status" && grep -qs "AIRFLOW_MPI_JOB_ID=$AIRFLOW_MPI_JOB_ID" "$file" || continue
        # What copies a rank's output ends by itself, once it has passed the last line on.
        ! grep -qsx -e rank.py -e sed "$proc/comm" || continue
        ! readlink "$proc/fd/"* | grep -qF -e /dev/pts/ -e "$am_run/lines." ${pipes:+-e "$pipes"} || echo "${proc##*/}"
    done
}

# For every tick. mpirun waits until its ranks' output is closed, which a process in the background may never do.
# Such processes get five seconds, then SIGTERM, and five more. Succeeds when it first sends a signal.
end_leftovers() {
    am_ids=$(idle_daemons)
    if [ -n "$am_ids" ]; then am_idle=$((${am_idle:-0} + 1)); else am_idle=0 am_signalled=; fi
    [ "$am_idle" -gt 5 ] && am_ids=$(leftovers $am_ids 2>/dev/null) && [ -n "$am_ids" ] || return 1
    if [ "$am_idle" -gt 10 ]; then kill -KILL $am_ids; else kill -TERM $am_ids; fi 2>/dev/null
    [ -z "$am_signalled" ] && am_signalled=1
}

# Records the process from which all ranks descend. One that detaches itself is adopted by the first process.
record_top() {
    if [ -e "$am_run/set-up" ]; then echo "$PPID"; else echo $$; fi >"$am_run/top"
}

# Runs the program in the saved environment. Its last events are `exit CODE` and, when its output ends, `silent`.
start_program() {
    mkfifo "$am_run/output"
    {
        sh "$am_home/output.sh" <"$am_run/output" 3>&-
        echo silent >&3
    } &
    {
        (. "$am_run/environment" && exec "$@") >"$am_run/output" 2>&1 3>&- &
        echo $! >"$am_run/program"
        wait $! 2>/dev/null
        echo "exit $?" >&3
    } &
}

# Sends SIGTERM to the lead's program. Succeeds if that is mpirun, which has nothing to save once its ranks have
# gone, and may wait for a lost worker for ever.
terminate_program() {
    read -r program 2>/dev/null <"$am_run/program" || return 1
    ids=$(programs_below "$program" yes)
    names=$(for id in $ids; do cat "/proc/$id/comm"; done 2>/dev/null)
    kill -TERM $ids 2>/dev/null
    echo "$names" | grep -q -e ^mpirun -e ^mpiexec -e ^orterun -e ^prte
}

# Prints what output.sh has kept, and the parts of a return value only if the exit code $1 is 0.
repeat_result() {
    cat "$am_run/result" 2>/dev/null
    [ "$1" != 0 ] || cat "$am_run/parts" 2>/dev/null
    # containerd drops what it has not read when the container ends, and a container cannot tell how far it is.
    [ ! -e "$am_run/talkative" ] || sleep 1
}

# Ends output.sh's input, which a process that the program left behind may be holding open. The reader of the log
# drops the line's end, so a last line that has none is whole too.
end_output() { tell "$am_run/output" "${am_control}end"; }
