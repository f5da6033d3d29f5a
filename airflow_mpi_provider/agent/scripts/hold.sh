# The worker's end of the session that the lead holds; lead.sh describes what is said.
# hold.sh HOST LEAD: HOST is this worker as the lead calls it, LEAD the lead's own host name.
. /etc/airflow-mpi/common.sh
host=$1

# Over IPv6 Hydra's proxies call the lead back by name (see session.sh), and give up at the first failure.
if [ -n "$am_calls_back" ] && [ "${SSH_CLIENT#*:}" != "$SSH_CLIENT" ] && command -v getent >/dev/null; then
    tries=0
    until getent hosts "$2" | grep -q "^${SSH_CLIENT%% *}" || [ $((tries += 1)) -gt 150 ]; do nap 0.2; done
fi

# A session of an earlier try may not have noticed its end yet, so each has a pipe of its own.
orders=$am_run/session.$$
mkfifo "$orders"
exec 4<>"$orders" 5<&0
{
    while read -r order; do echo "$order"; done <&5
    echo gone
} >&4 2>/dev/null &
trap '' PIPE
tell "$am_run/events" "opened $orders"
echo "ready $host"

while read -r order <&4; do
    case $order in
    failed | terminated | leftovers) echo "$order $host" ;;
    stop) { drain_ranks; echo "drained $host"; } & ;;
    done | bye)
        echo "bye $host"
        break ;;
    gone) break ;;
    esac
done
rm -f "$orders"
tell "$am_run/events" "$order $orders"
