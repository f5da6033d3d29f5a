# lead.sh PROGRAM...: waits for the workers, runs the program (mpirun), and tells the workers how it ended.
# The agent does all that if start.sh has chosen it. Otherwise:
#
# One session to each worker (hold.sh) lasts as long as this script.
#   We say:      stop (terminate your ranks), done (no retry follows), bye.
#   Workers say: ready, failed (a rank has), terminated (its pod was told to stop), drained (no rank is left), bye,
#                leftovers (it stops what its ranks left running).
. /etc/airflow-mpi/common.sh
export PATH="$am_home/bin:$PATH"
# A controller's own agent comes later in the container's environment than ours.
[ -z "$am_kubectl" ] || export OMPI_MCA_plm_rsh_agent="$am_home/bin/ssh"
# Every node has these with the same address, at which Open MPI would wait for a peer for ever.
# It refuses to be told both which interfaces to use and which to leave.
if [ -n "$am_on_node" ] && ! { env && ompi_info --parsable --level 9 --param btl tcp; } 2>/dev/null |
    grep -q -e '^OMPI_MCA_btl_tcp_if_' -e 'tcp_if_..clude:source:[^d]'; then
    export OMPI_MCA_btl_tcp_if_exclude=127.0.0.1/8,sppp,docker0,virbr0,nodelocaldns,kube-ipvs0
fi
if [ -e "$am_run/agent" ]; then
    # Only the lead can start a command in another pod, and it needs no address for that.
    export OMPI_MCA_plm_rsh_no_tree_spawn=1 PRTE_MCA_plm_ssh_no_tree_spawn=1 OMPI_MCA_if_base_do_not_resolve=1
    export I_MPI_HYDRA_BRANCH_COUNT=0
fi
save_environment
record_top

# The last arguments are what each rank runs. mpirun would drop an empty one and split at a colon, so it is
# given rank.sh instead, which has them from the settings.
if [ -n "$am_program_words" ] && [ ! -e "$am_run/doomed" ]; then
    shift
    options=$(($# - am_program_words))
    for word; do
        shift
        [ $((options -= 1)) -lt 0 ] || set -- "$@" "$word"
    done
    set -- mpirun ${am_tag_option:+"$am_tag_option"} ${AIRFLOW_MPI_ADDRESS:+-localhost "$AIRFLOW_MPI_ADDRESS"} \
        "$@" "$am_home/rank.sh"
fi

[ ! -e "$am_run/agent" ] || exec_agent lead "$am_home/agent.json" "$@"
open_events

# A session by kubectl also ends when the API server restarts, which says nothing about the worker.
held() { [ -e "$am_run/bye/$1" ] || { [ -e "$am_run/ready/$1" ] && [ -z "$am_kubectl" ]; }; }

hold() {
    tries=0
    until held "$1" || [ -e "$am_run/leaving" ]; do
        "$am_home/bin/ssh" -o ConnectionAttempts=1 "$1" "exec sh $am_home/hold.sh $1 $myself" \
            0<>"$am_run/to/$1" >>"$am_run/events" 2>"$am_run/trying/$1" 3>&-
        ! held "$1" && [ ! -e "$am_run/leaving" ] || break
        [ ! -s "$am_run/trying/$1" ] || mv "$am_run/trying/$1" "$am_run/why/$1"
        # Quick at first, when start-up time counts, but never a storm of look-ups.
        tries=$((tries + 1))
        if [ $((tries * expected)) -lt 300 ]; then nap 0.1; else sleep $((1 + expected / 200)); fi
    done
    [ ! -e "$am_run/ready/$1" ] || echo "closed $1" >&3
}

tell_workers() {
    for file in "$am_run"/ready/*; do tell "$am_run/to/${file##*/}" "$1"; done
}

explain_wait() {
    for host in $hosts; do
        [ ! -e "$am_run/ready/$host" ] || continue
        why=$(tail -n 1 "$am_run/why/$host" 2>/dev/null | tr -d '\r')
        say "waiting for $((expected - ready)) of $expected workers; ${host%%.*}: ${why:-no answer yet}"
        return
    done
}

# The job cannot go on, through no fault of the program. Whatever that exits with now is no success.
interrupt() {
    [ -z "$interrupted" ] || return 0
    interrupted=1
    last_words "$1"
    say "$2"
    [ "$phase" = running ] || return 0
    enter draining "$am_grace"
    tell_workers stop
    { drain_ranks; echo drained-here >&3; } &
}

enter() { phase=$1 left=$2; }

leave() {
    enter leaving 4
    : >"$am_run/leaving"
    end_output
    if [ -n "$interrupted" ] || [ "$code" = 0 ] || [ "$code" = 143 ]; then tell_workers done; else tell_workers bye; fi
}

stop_program() {
    enter stopping "$am_grace"
    ! terminate_program || left=4
}

# Moves on when what the phase waits for has happened, or its time is up.
advance() {
    case $phase in
    waiting)
        if [ -n "$interrupted" ]; then
            leave
        elif { [ -n "$named" ] && [ "$ready" -ge "$needed" ]; } ||
            { [ -e "$am_run/doomed" ] && [ "$seconds" -ge 5 ]; }; then
            enter running "${am_run_limit:-0}"
            silent=
            started_at=$seconds
            start_program "$@"
        elif [ "$am_patience" != 0 ] && [ "$seconds" -ge "$am_patience" ]; then
            explain_wait
            die "gave up on the workers after $seconds seconds"
        fi ;;
    running)
        # The first tick may come at once, so one more is allowed.
        [ -z "$am_run_limit" ] || [ "$left" -ge 0 ] || interrupt run-timeout "time_limits.run has passed"
        # Open MPI 5 may hang while it aborts a job whose other ranks were still starting.
        if [ "$phase" = running ] && [ -n "$failed_at" ] && [ $((seconds - failed_at)) -ge 30 ]; then
            say "stopping mpirun, which has not ended 30 seconds after a rank failed"
            stop_program
        fi ;;
    draining) if [ "$left" -le 0 ] || { [ -n "$drained_here" ] && [ "$busy" -le 0 ]; }; then stop_program; fi ;;
    stopping) [ "$left" -gt 0 ] || leave ;;
    esac
}

finished() { [ "$phase" = leaving ] && [ "$connected" = 0 ] && [ -n "$silent" ]; }

mkdir "$am_run/to" "$am_run/ready" "$am_run/drained" "$am_run/bye" "$am_run/trying" "$am_run/why"
read -r myself </proc/sys/kernel/hostname
hosts=$(sed -e 's/[ :].*//' -e '/^localhost$/d' -e "/^$am_lead\$/d" -e "/^$am_lead\\./d" \
    "${AIRFLOW_MPI_HOSTFILE:-/dev/null}")
expected=0
for host in $hosts; do expected=$((expected + 1)); done
if [ "$expected" != 0 ]; then
    [ -n "$am_kubectl" ] || [ -e "$am_run/doomed" ] || "$am_home/bin/ssh" --check || exit
    (cd "$am_run/to" && mkfifo $hosts)
fi
{ wait_for_names; echo named >&3; } &

# An elastic program looks for workers itself.
if [ -n "$am_elastic" ] && [ "$expected" != 0 ]; then needed=1; else needed=$expected; fi
ready=0 connected=0 busy=0 seconds=0 code=143 failed_at= interrupted= drained_here= named= silent=1
enter waiting 0
advance "$@"
until finished; do
    read -r event subject <&3 || continue
    case $event in
    tick)
        seconds=$((seconds + 1)) left=$((left - 1))
        if [ "$phase" = waiting ] && { [ "$seconds" = 10 ] || [ $((seconds % 30)) = 0 ]; }; then explain_wait; fi
        if [ "$phase" = running ] && end_leftovers; then echo "leftovers $myself" >&3; fi
        if [ "$phase" = leaving ] && [ "$left" -le 0 ]; then break; fi ;;
    leftovers) say "the ranks on ${subject%%.*} have ended; stopping what they left running in the background" ;;
    named)
        named=1
        for host in $hosts; do hold "$host" & done ;;
    ready)
        [ ! -e "$am_run/ready/$subject" ] || continue
        : >"$am_run/ready/$subject"
        ready=$((ready + 1)) connected=$((connected + 1)) busy=$((busy + 1))
        [ "$phase" != leaving ] || leave ;;
    term) [ "$phase" = leaving ] && [ "$code" = 0 ] || interrupt terminated "this pod was told to stop" ;;
    terminated)
        if [ -n "$am_elastic" ]; then
            tell "$am_run/to/$subject" stop
            tell "$am_run/to/$subject" bye
        elif [ "$phase" != leaving ] || [ "$code" != 0 ]; then
            interrupt "worker-terminated ${subject%%.*}" "worker ${subject%%.*} was told to stop"
        fi ;;
    failed) [ -n "$am_elastic$failed_at" ] || failed_at=$seconds ;;
    bye) : >"$am_run/bye/$subject" ;;
    drained | closed)
        [ -e "$am_run/drained/$subject" ] || busy=$((busy - 1))
        : >"$am_run/drained/$subject"
        if [ "$event" = closed ]; then
            connected=$((connected - 1))
            if [ ! -e "$am_run/bye/$subject" ] && [ -z "$am_elastic" ] && [ "$code" != 0 ]; then
                interrupt "worker-lost ${subject%%.*}" "lost worker ${subject%%.*}"
            fi
        fi ;;
    drained-here) drained_here=1 ;;
    exit)
        code=$subject
        leave ;;
    silent) silent=1 ;;
    esac
    advance "$@"
done

# A rank can fail for want of a worker whose node is dead, well before ssh or the cluster notices.
for host in $hosts; do
    [ "$code" = 0 ] || [ -n "$am_elastic" ] || [ ! -e "$am_run/ready/$host" ] || [ -e "$am_run/bye/$host" ] ||
        last_words "worker-lost ${host%%.*}"
done
repeat_result "$code"
[ -z "$interrupted" ] || exit 143
# A pod's name goes when it ends, and the other pods may be about to look it up.
if [ "$code" = 0 ] && [ -n "$am_shortest_run" ] && [ $((seconds - started_at)) -lt "$am_shortest_run" ]; then
    sleep $((am_shortest_run - seconds + started_at))
fi
exit "$code"
