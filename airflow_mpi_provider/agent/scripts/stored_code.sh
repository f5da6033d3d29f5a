# stored_code.sh SHA256 SECONDS: fills the job's code folder from object storage, in an init container.
# A link expires. Airflow renews it while this pod waits, for which it has so many seconds.
. "${0%/*}/common.sh"
link=$am_run/link
archive=$am_run/code.tar.gz
outage_seconds=120
for tool in tar gzip sha256sum; do
    command -v $tool >/dev/null || die "no $tool in the image: install it, or name an image that has it in code.image"
done

# Each of these prints the HTTP status, and fails if no whole answer came.
by_python() { "$python" -I "$am_home/download.py" "$link" "$archive"; }
by_curl() { curl -gsSL --connect-timeout 30 --speed-time 30 --speed-limit 1 -w '%{http_code}' -o "$archive" "$(cat "$link")"; }
by_wget() {
    wget -q -S -O "$archive" "$(cat "$link")" 2>"$am_run/headers" && echo 200 && return
    sed -n 's/.*HTTP\/[0-9.]* \([45][0-9][0-9]\).*/\1/p' "$am_run/headers" | tail -n 1 | grep .
}
download=
! command -v wget >/dev/null || download=by_wget
! command -v curl >/dev/null || download=by_curl
for name in $am_pythons; do
    python=$(PATH=$am_path && command -v "$name") && "$python" -I -S -c 'import _ssl, secrets' 2>/dev/null &&
        download=by_python && break
done
[ -n "$download" ] || die "no Python, curl or wget in the image: name an image that has one in code.image"

wait_for_new_link() {
    say "the store answered $status to the link for the code; waiting for Airflow to renew it"
    deadline=$(($(date +%s) + $1))
    while [ "$(cat "$am_home-code/link")" = "$(cat "$link")" ]; do
        [ "$(date +%s)" -lt "$deadline" ] || die "the store answered $status to the link for the code, and no task has renewed it"
        nap 1
    done
}

is_renewed= failing_since=
while :; do
    cat "$am_home-code/link" >"$link"
    status=$($download 2>"$am_run/why") || status=
    case $status in
    200) break ;;
    '' | 408 | 429 | 5??)
        failing_since=${failing_since:-$(date +%s)}
        [ $(($(date +%s) - failing_since)) -lt $outage_seconds ] ||
            die "the store of the code cannot be reached from this pod: ${status:+it answered }${status:-$(cat "$am_run/why")}"
        nap 2 ;;
    *)
        [ -z "$is_renewed" ] || die "the store answered $status to a new link for the code."
        wait_for_new_link "$2"
        is_renewed=1 failing_since= ;;
    esac
done

[ "$(gzip -dc "$archive" 2>/dev/null | tee "$am_run/code.tar" | sha256sum)" = "$1  -" ] ||
    die "the archive $1.tar.gz in the store is not the code that the task has"
tar -xmof "$am_run/code.tar" -C "$am_run-code" || die "the code cannot be unpacked"
rm "$archive" "$am_run/code.tar" "$link"
