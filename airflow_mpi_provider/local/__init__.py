"""Jobs as processes on this machine, to try a DAG without a cluster."""
