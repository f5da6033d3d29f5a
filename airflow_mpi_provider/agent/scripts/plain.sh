# The lead of a job without the agent. It waits for the workers, runs the program, and passes SIGTERM on.
stopped= code=$(cat "$am_run/setup-failed" 2>/dev/null)
mkdir "$am_run/to" "$am_run/ready" "$am_run/drained"
[ -z "$am_transport" ] || echo "${am_control}transport $am_transport${am_may_dial:+, since the image has no Python 3.8 or later}"
[ -z "$am_idle_limit" ] || say "time_limits.idle cannot stop this job, since no agent reads its GPUs"
trap 'ending terminated; stopped=1' TERM
interrupt() { ending "$1" && say "$2" && kill -TERM $$; }
count() { ls "$am_run/$1" | wc -l; }
tell_workers() { for name in $(ls "$am_run/ready"); do tell "$am_run/to/$name" "$1"; done; }

# wait_until SECONDS CONDITION: fails if the time is up first.
wait_until() {
    deadline=$(($(date +%s) + $1))
    until eval "$2"; do [ "$(date +%s)" -lt "$deadline" ] && nap 0.1 || return; done
}

# hold NAME HOST: keeps a call to a worker open. hold.sh describes what is said in it.
hold() {
    "$am_home/bin/ssh" -o ConnectionAttempts=1 "$2" "exec /bin/sh $am_home/hold.sh $1" 0<>"$am_run/to/$1" 2>"$am_run/why" |
        while read -r word; do case $word in
            ready | drained) : >"$am_run/$word/$1" ;;
            terminated) [ -n "$am_elastic" ] || interrupt "worker-terminated $1" "worker $1 was told to stop" ;;
            bye) rm "$am_run/ready/$1" "$am_run/to/$1" ;;
        esac; done
    # A call by kubectl also ends when the API server restarts, which says nothing about the worker.
    [ -z "$am_kubectl" ] && rm "$am_run/ready/$1" 2>/dev/null || return 0
    [ -n "$am_elastic" ] || interrupt "worker-lost $1" "lost worker $1"
}

# A DNS cache would repeat "no such name" for 30 s, so each second asks for another name: see render/dns.py.
is_listed() { [ -n "$stopped" ] || [ "$(getent ahosts "_n$(($(date +%s) % am_listings))._udp.$1" | grep -c STREAM)" -ge "$2" ]; }
if [ -n "$am_listed" ] && command -v getent >/dev/null && wait_until 10 "is_listed $am_domain 1"; then
    wait_until "$am_listing_limit" "is_listed $am_domain $am_listed"
    [ -z "$am_lead_service" ] || wait_until "$am_lead_service_limit" "is_listed $am_lead_service 1"
fi
for host in $(cat "$am_run/hosts" 2>/dev/null); do
    mkfifo "$am_run/to/${host%%.*}"
    while [ -p "$am_run/to/${host%%.*}" ]; do hold "${host%%.*}" "$host"; nap 0.3; done 9>&- &
done
# An elastic program starts with one worker, and looks for the others itself.
workers=$(count to)
can_start() { [ -n "$stopped" ] || [ "$(count ready)" -ge $((${am_elastic:-0} && workers ? 1 : workers)) ]; }
wait_until 10 can_start || say "waiting for $((workers - $(count ready))) of $workers workers; $(tail -n 1 "$am_run/why")"
[ -n "$code" ] || wait_until "$am_start_timeout" can_start || die "gave up on the workers"

if [ -z "$stopped$code" ]; then
    # Log rotation may take the lines with the result, so they are kept and printed again.
    mkfifo "$am_run/output" "$am_run/copy"
    fold -b -w 1048576 <"$am_run/copy" | grep -a -e ::result:: -e "${am_control}value " | tail -n 1100 >"$am_run/kept" &
    tee "$am_run/copy" <"$am_run/output" & copier=$!
    [ -z "$am_run_limit" ] || { sleep "$am_run_limit" && interrupt run-timeout "time_limits.run has passed"; } &
    echo "${am_control}program-start"
    (export AIRFLOW_MPI_PROCESS=program && launch "$@") >"$am_run/output" 2>&1 9>&- &
    wait $! 2>/dev/null
    code=$?
    if [ -n "$stopped" ]; then
        tell_workers stop && drain_ranks && wait_until "$am_grace" '[ "$(count drained)" -ge "$(count ready)" ]'
        # mpirun has nothing to save once its ranks have gone, and may wait for a lost worker for ever.
        terminate program & wait_until $((workers ? 4 : am_grace)) "! running $!"
    fi
    # A process that the program has left behind may hold its output open.
    wait_until 3 "! running $copier" || kill "$copier"
    # containerd needs time to read the log. And a pod's name goes when it ends, which others may be about to look up.
    sleep $((code ? 1 : am_linger))
    sed "s/^/${am_control}again /" "$am_run/kept" | tee "$am_run/state" | sed "1s/^/$(printf '\026')\n/"
fi
[ -z "$stopped" ] || code=143
# After this code the lead's Job would make another pod.
[ -z "$am_renumbers" ] || [ "$code" != 121 ] || code=1
if [ "$code" = 0 ] || [ "$code" = 143 ]; then tell_workers released; else tell_workers retried; fi
# A rank can fail for want of a worker whose node is dead, well before ssh or the cluster notices.
wait_until 4 '[ "$(count ready)" = 0 ]' || [ "$code" = 0 ] || ending "worker-lost $(ls "$am_run/ready" | head -n 1)"
exit "$code"
