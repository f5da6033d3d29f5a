# Copies the program's output, and at its end repeats the result, which log rotation may have taken.
. /etc/airflow-mpi/common.sh

command -v awk >/dev/null || exec cat
mkfifo "$am_run/copy"
# fold bounds the memory that a line without an end can take.
fold -b -w 1048576 <"$am_run/copy" |
    LC_ALL=C awk -v "parts=$am_run/parts" -v "talkative=$am_run/talkative" -f "$am_home/result.awk" >"$am_run/result" &
# Whatever happens to the search must not end the program.
trap '' PIPE
tee "$am_run/copy"
wait
