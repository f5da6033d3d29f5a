# lead.sh PROGRAM...: prepares for mpirun if the job has one, and starts the lead's agent.
. "${0%/*}/common.sh"
pwd >"$am_run/folder"
. "$am_home/trackers.sh"
if [ -n "$am_transport" ]; then
    am_path=$am_home/bin:$am_path
    # A controller's own agent comes later in the container's environment than ours.
    [ -z "$am_kubectl" ] || export OMPI_MCA_plm_rsh_agent="$am_home/bin/ssh"
    # Every node has these with the same address, at which Open MPI would wait for a peer for ever.
    # It refuses to be told both which interfaces to use and which to leave.
    if [ -n "$am_on_node" ] && ! { env && ompi_info --parsable --level 9 --param btl tcp; } 2>/dev/null |
        grep -q -e '^OMPI_MCA_btl_tcp_if_' -e 'tcp_if_..clude:source:[^d]'; then
        export OMPI_MCA_btl_tcp_if_exclude=127.0.0.1/8,sppp,docker0,virbr0,nodelocaldns,kube-ipvs0
    fi
    # The arguments show our mpirun line as one would type it. In the line that runs, rank.sh has the program's place.
    [ -z "$am_launch" ] || eval "set -- $am_launch"
    [ -e "$am_run/dials" ] ||
        sed -e 's/[ :].*//' -e '/^localhost$/d' -e "/^$am_lead/d" "$AIRFLOW_MPI_HOSTFILE" >"$am_run/hosts"
    [ ! -s "$am_run/hosts" ] || [ -n "$am_kubectl" ] || "$am_home/bin/ssh" --check || exit
fi
[ ! -s "$am_run/python" ] || launch_agent lead "$am_home/agent.json" "$@"
. "$am_home/plain.sh"
