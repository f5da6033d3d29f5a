# hold.sh POSITION [ADDRESS]: the worker's end of the lead's call. Only a lead with the agent gives its address.
# If this worker has Python too, it says `agent` and dials that address. Otherwise the call stays open:
#   The lead says: stop (terminate your ranks), then released, or retried if another try of it may follow.
#   We say:        ready, terminated (this pod was told to stop), drained (no rank is left), bye.
. "${0%/*}/common.sh"
if [ -n "${2-}" ] && [ -s "$am_run/python" ] && [ -p "$am_run/events" ]; then
    echo "$2" >"$am_run/lead-address"
    tell "$am_run/events" "dial $1"
    exec echo agent
fi
trap '' PIPE
tell "$am_run/events" opened
echo ready
{ until [ -e "$am_run/terminated" ]; do sleep 1 >/dev/null 2>&1; done && echo terminated; } &
while read -r order && [ "$order" = stop ]; do drain_ranks && echo drained; done
kill $! 2>/dev/null
echo bye
# A call by kubectl also ends when the API server restarts, and the lead then calls again.
[ -z "$order" ] && [ -n "$am_kubectl" ] || tell "$am_run/events" "${order:-lead-gone}"
