#!/bin/sh
# Stands in for ssh. A command for one of the job's pods runs there in that container's own environment and folder.
# Any other use goes to the real ssh unchanged.
am_home=/etc/airflow-mpi
. "$am_home/common.sh"

real_ssh() {
    (PATH=$(echo ":$am_path:/usr/bin" | sed "s|:$am_home/bin||g; s/^://") && command -v ssh) ||
        die "no ssh in the image: the launcher needs OpenSSH's client (the package openssh-client)"
}
if [ "${1-}" = --check ]; then
    id -un >/dev/null 2>&1 || die "user $(id -u) is not in the image's /etc/passwd, and ssh needs it to be"
    real_ssh >/dev/null
    exit
fi

# ssh makes its output non-blocking for everyone who shares it, and mpirun would then drop the end of its own.
# A pipe that is opened anew has flags of its own.
if [ -p /dev/stdout ] && [ -w /dev/stdout ]; then exec >/dev/stdout; fi
if [ -p /dev/stderr ] && [ -w /dev/stderr ]; then exec 2>/dev/stderr; fi

# Options may stand before and after the host.
host= options= command= value=
for word; do
    if [ -n "$command" ] || { [ -n "$host" ] && [ -z "$value" ] && [ "${word#-}" = "$word" ]; }; then
        command="$command $word"
    elif [ -n "$value" ] || [ "${word#-}" != "$word" ]; then
        options="$options $(quoted "$word")"
        case $value$word in -[BbcDEeFIiJLlmOoPpQRSWw] | -[!o][BbcDEeFIiJLlmOoPpQRSWw]) value=1 ;; *) value= ;; esac
    else
        host=$word
    fi
done
name=${host#*@}
# Tools ask for the version to learn whether there is an ssh at all.
[ ! -e "$am_run/dials" ] || [ "$options$host" != " '-V'" ] || exec echo "airflow-mpi agent" >&2
case $name in "$am_job"-*) ;; *) ssh=$(real_ssh) && exec "$ssh" "$@"; exit ;; esac

# Hydra's proxies would look the caller's name up, once. They take no IPv6 address in its place.
case ${AIRFLOW_MPI_POD_ADDRESS-}:$command in *.*.*.*:*hydra_*proxy*)
    command=$(printf '%s\n' "$command" | sed -E "s/(--control-port|--upstream-host) [^ :]+/\1 $AIRFLOW_MPI_POD_ADDRESS/") ;;
esac
if [ -e "$am_run/dials" ]; then
    case $options in *"'-n'"*) exec </dev/null ;; esac
    launch_agent rsh "$am_run" "$name" "${command:-exec /bin/sh}"
fi
[ -z "$am_kubectl" ] || exec "$am_kubectl" exec -i "$name" -c "$am_container" -- /bin/sh "$am_home/session.sh" "$command"

# ssh refuses a key that others can read, and a volume's owner and mode cannot suit every user.
[ -e "$am_run/key" ] || (umask 077 && cat "$am_home-keys/ssh-privatekey" >"$am_run/key.$$" && mv "$am_run/key.$$" "$am_run/key")
ssh=$(real_ssh) || exit
eval "set -- $options"
# One DNS server may go on denying a name that another knows, so ssh gets the address that the agent or we found.
[ "${name#*.}" != "$name" ] || name=$name.$am_domain
tries=0
while command -v getent >/dev/null && [ $((tries += 1)) -le 45 ]; do
    address=$(grep -s . "$am_run/address.${name%%.*}" || getent ahosts "$name") && set -- -o "HostName=${address%% *}" "$@" && break
    if [ "$tries" -le 10 ]; then nap 0.1; else sleep 1; fi
done
set -- "$ssh" -F "$am_home/ssh_config" "$@" "$host" ${command:+"exec /bin/sh $am_home/session.sh $(quoted "$command")"}
case $command in *" orted "* | */orted\ *) ;; *) exec "$@" ;; esac

# Open MPI 4 drops the rest of its output if a signal interrupts its last writes, as that of a child's end would.
"$@" || exit
exec </dev/null >/dev/null 2>&1
while running "$PPID"; do nap 0.2; done
