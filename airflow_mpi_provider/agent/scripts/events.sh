# The second container of the lead's pod. It prints the lead's state whenever that rings, and ends with the lead.
PATH=/usr/bin:/bin:$PATH
cd /run/airflow-mpi || exit 0
trap '' TERM
# The kubelet starts the main container first, so a long wait means that it has not come as far as start.sh.
tries=0
until [ -p doorbell ] || [ $((tries += 1)) -gt 1200 ]; do sleep 0.1 2>/dev/null || sleep 1; done
# The pipe is first opened for writing too, since opening it to read would wait for a lead that has ended.
[ ! -p doorbell ] || { exec 3<>doorbell 4<doorbell 3>&- && while read -r _ <&4; do cat state; done; }
cat state 2>/dev/null
# containerd drops what it has not read when a container ends.
[ -z "$(find state -size +16k 2>/dev/null)" ] || sleep 1
