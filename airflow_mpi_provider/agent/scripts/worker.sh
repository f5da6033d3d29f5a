# worker.sh [SSHD...]: hosts ranks until the lead has ended for good. The arguments replace our own sshd.
. /etc/airflow-mpi/common.sh
save_environment
record_top
[ ! -e "$am_run/agent" ] || exec_agent worker "$am_home/agent.json"
open_events

our_sshd() {
    set -- "$sshd" -De -f /dev/null -p "$am_port" -h "$am_run/host-key" \
        -o "AuthorizedKeysFile=$am_home-keys/ssh-publickey ${am_usual_port:+.ssh/authorized_keys}" \
        -o StrictModes=no -o PidFile=none \
        -o PasswordAuthentication=no -o ChallengeResponseAuthentication=no -o UseDNS=no -o LogLevel=ERROR \
        -o MaxStartups=200 -o ClientAliveInterval=15 -o ClientAliveCountMax=8
    # A manifest may call the sshd that its controller would have started. One port that cannot be had is no error.
    if [ -n "$am_usual_port" ]; then
        usual=$(sed -n 's/^ *Port  *\([0-9]*\).*/\1/p' /etc/ssh/sshd_config 2>/dev/null | head -n 1)
        [ "${usual:-22}" = "$am_port" ] || set -- "$@" -p "${usual:-22}"
    fi
    # Red Hat's images lock root's account, and sshd lets only PAM overlook that.
    ! grep -qs '^root:!' /etc/shadow || set -- "$@" -o UsePAM=yes
    exec "$@"
}

if [ $# = 0 ] && [ -z "$am_kubectl" ]; then
    sshd=$(PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin command -v sshd) ||
        die "no sshd in the image: workers need OpenSSH's server (the package openssh-server)"
    id -un >/dev/null 2>&1 || die "user $(id -u) is not in the image's /etc/passwd, and sshd needs it to be"
    case $(getent passwd "$(id -u)" 2>/dev/null) in
    */nologin | */false) die "user $(id -u) has no login shell, and sshd needs one" ;;
    esac
    # The bits of SETGID, SETUID and SYS_CHROOT. Without them, root's sshd starts but refuses every login.
    if [ "$(id -u)" = 0 ] && [ $((0x$(sed -n 's/^CapEff:.//p' /proc/self/status) & 0x400c0)) != $((0x400c0)) ]; then
        die "sshd needs the capabilities SYS_CHROOT, SETUID and SETGID as root, and this container lacks one"
    fi
    (umask 077 && cat "$am_home-keys/host-key" >"$am_run/host-key")
    set -- our_sshd
fi
if [ $# != 0 ]; then
    { mkdir -p /run/sshd && chmod 755 /run/sshd; } 2>/dev/null
    {
        (. "$am_run/environment" && "$@") 3>&-
        echo "sshd $?" >&3
    } &
fi

# mpirun may end before its ssh does, and that would report a broken connection in the log of a good job.
let_sessions_close() {
    for _ in 1 2 3 4 5 6 7 8 9 10; do
        grep -qs '^sshd.*@notty' /proc/[0-9]*/cmdline || return 0
        nap 0.1
    done
}

session= tries=0 alone=0 told= left=
while :; do
    read -r event subject <&3 || continue
    case $event in
    opened)
        session=$subject tries=$((tries + 1)) alone=0
        [ -z "$told" ] || tell "$session" terminated ;;
    done | bye | gone)
        [ "$subject" = "$session" ] || continue
        session=
        [ -z "$told" ] || break
        # The lead opens a session by kubectl again, and that is no new try.
        if [ "$event" = gone ] && [ -n "$am_kubectl" ]; then
            tries=$((tries - 1))
            continue
        fi
        if [ -z "$am_keep_workers" ] && { [ "$event" = done ] || [ "$tries" -gt "$am_backoff_limit" ]; }; then
            let_sessions_close
            if [ "$event" = gone ]; then last_words lead-gone; else last_words released; fi
            exit 0
        fi ;;
    failed) tell "$session" failed ;;
    term)
        # Staying until the lead has finished keeps mpirun from killing the ranks on other workers.
        [ -z "$told" ] || continue
        told=1 left=2
        last_words terminated
        [ -n "$session" ] || break
        tell "$session" terminated ;;
    tick)
        ! end_leftovers || tell "$session" leftovers
        # The lead answers `stop`. If it cannot be heard, the ranks here must still have their warning.
        if [ -n "$told" ] && [ $((left -= 1)) = -1 ] && [ ! -e "$am_run/stopping" ]; then drain_ranks & fi
        [ -z "$session$am_keep_workers" ] || continue
        if [ $((alone += 1)) = "$am_patience" ]; then
            say "no launcher has called for $alone seconds"
            exit 0
        fi ;;
    sshd)
        # The user's own may have put itself in the background, and sessions outlive it anyway.
        [ "$subject" = 0 ] || [ -n "$told" ] || {
            say "sshd ended with exit code $subject"
            exit "$subject"
        } ;;
    esac
done
[ -e "$am_run/stopping" ] || drain_ranks
exit 143
