"""What each role means for a job's verdict, where the job's record does not say."""

from airflow_mpi_provider.job.stored.tracking import Record, Roles

_UNDER_ITS_CONTROLLER = {
    "mpi": Roles(lead="launcher", deciding=("launcher",), hosting=("worker",)),
    "chainer": Roles(lead="master", deciding=("master",), hosting=("worker",), lead_hosts_ranks=True),
    "pytorch": Roles(lead="master", deciding=("master", "worker"), lead_hosts_ranks=True),
    "mxnet": Roles(lead="scheduler", deciding=("scheduler", "worker")),
}
_PYTORCH_UNDER_THE_AGENT = Roles(
    lead="master", deciding=("master",), hosting=("worker",), lead_hosts_ranks=True
)
_UNKNOWN = Roles(lead="", deciding=())


def roles_of(kind: str, record: Record) -> Roles:
    """A record lacks the roles if the job is someone else's, was deleted, or was made by 0.2.0."""
    if record.roles:
        return record.roles
    if kind == "pytorch" and record.agent:
        return _PYTORCH_UNDER_THE_AGENT
    return _UNDER_ITS_CONTROLLER.get(kind, _UNKNOWN)
