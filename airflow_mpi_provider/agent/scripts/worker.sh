# worker.sh PROGRAM...: starts a worker's agent. By SSH, the arguments are an sshd to run in place of ours.
. "${0%/*}/common.sh"
pwd >"$am_run/folder"
. "$am_home/trackers.sh"
[ ! -e "$am_run/dials" ] || launch_agent worker "$am_home/agent.json" "$AIRFLOW_MPI_GROUP-$AIRFLOW_MPI_INDEX" "$@"
# Without Python and without mpirun, each pod runs the program by itself.
[ -n "$am_transport" ] || launch /bin/sh "$am_home/lead.sh" "$@"

(umask 077 && PATH=$am_path && export -p >"$am_run/environment")
if [ $# = 0 ] && [ -z "$am_kubectl" ]; then
    am_sshd=$(PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin command -v sshd) ||
        die "no sshd in the image: workers need OpenSSH's server (the package openssh-server)"
    id -un >/dev/null 2>&1 || die "user $(id -u) is not in the image's /etc/passwd, and sshd needs it to be"
    ! getent passwd "$(id -u)" | grep -qE '/(nologin|false)$' || die "user $(id -u) has no login shell, and sshd needs one"
    # These are the bits of SETGID, SETUID and SYS_CHROOT. Without them, root's sshd refuses every login.
    [ "$(id -u)" != 0 ] || [ $((0x$(sed -n 's/^CapEff:.//p' /proc/self/status) & 0x400c0)) = $((0x400c0)) ] ||
        die "sshd needs the capabilities SYS_CHROOT, SETUID and SETGID as root, and this container lacks one"
    (umask 077 && cat "$am_home-keys/host-key" >"$am_run/host-key")
    set -- "$am_sshd" -De -f "$am_home/sshd_config" -p "$am_port"
    # A manifest may call the sshd that its controller would have started. One port that cannot be had is no error.
    am_usual=$(sed -n 's/^ *Port  *\([0-9]*\).*/\1/p' /etc/ssh/sshd_config 2>/dev/null | head -n 1)
    [ -z "$am_usual_port" ] || [ "${am_usual:-22}" = "$am_port" ] || set -- "$@" -p "${am_usual:-22}"
    # Red Hat's images lock root's account, and sshd lets only PAM overlook that.
    ! grep -qs '^root:!' /etc/shadow || set -- "$@" -o UsePAM=yes
fi

# Wait for the lead's call. hold.sh and the next lines write events into this pipe.
mkfifo "$am_run/events" && exec 3<>"$am_run/events"
{ mkdir -p /run/sshd && chmod 755 /run/sshd; } 2>/dev/null
[ $# = 0 ] || { (launch "$@") 3>&- || echo "sshd-failed $?" >&3; } &
# The lead calls only the hosts of its first hostfile, so a pod with a new index dials it. That needs Python.
if [ -n "$am_renumbers" ] && ! grep -q "^$am_job-$AIRFLOW_MPI_GROUP-$AIRFLOW_MPI_INDEX[.: ]" "$AIRFLOW_MPI_HOSTFILE"; then
    [ -s "$am_run/python" ] || { ending replaced && exit 143; }
    launch_agent worker "$am_home/agent.json" "$AIRFLOW_MPI_GROUP-$AIRFLOW_MPI_INDEX" 3>&-
fi
sleep "$am_start_timeout" && echo time-is-up >&3 &
trap 'ending terminated; : >"$am_run/terminated"' TERM
am_calls=0 am_is_open=
# Staying until the lead has finished keeps mpirun from killing the ranks on other workers.
until [ -e "$am_run/terminated" ] && [ -z "$am_is_open" ]; do
    read -r am_event am_detail <&3 || continue
    case $am_event in
    dial) kill $! 2>/dev/null; launch_agent worker "$am_home/agent.json" "$am_detail" 3>&- ;;
    opened) am_is_open=1 am_calls=$((am_calls + 1)) ;;
    time-is-up) [ "$am_calls" != 0 ] || [ -n "$am_keep_workers" ] || { say "no launcher has called"; exit 0; } ;;
    sshd-failed) say "sshd ended with exit code $am_detail" && exit "$am_detail" ;;
    released | retried | lead-gone)
        am_is_open=
        [ -z "$am_keep_workers" ] && [ ! -e "$am_run/terminated" ] || continue
        [ "$am_event" = released ] || [ "$am_calls" -gt "$am_backoff_limit" ] || continue
        if [ "$am_event" = lead-gone ]; then ending lead-gone; else ending released; fi
        # mpirun may end before its ssh does, which would then report a broken connection.
        nap 0.3 && exit 0 ;;
    esac
done
drain_ranks
exit 143
