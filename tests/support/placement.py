"""Jobs that are to lose a node."""

from sandbox.node import TAINT

RUNS_UNTIL_RESTARTED = 'echo "run $AIRFLOW_MPI_RESTART began"; [ "$AIRFLOW_MPI_RESTART" != 0 ] || sleep 900'


def preferring(node, tolerations=None):
    """Pod options for that node. The pod may go to any other, also to one that is dead but not yet marked."""
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]}
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": term}]}
    return {"tolerations": tolerations or [dict(TAINT)], "affinity": {"nodeAffinity": preferred}}
