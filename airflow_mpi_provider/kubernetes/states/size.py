"""How many workers a job has, and whether enough of its pods have nodes."""

from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.stored.tracking import Record
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot


def full_size(kind: str, record: Record) -> int | None:
    """The job's ``workers``. It is None for someone else's job."""
    if not record.pods:
        return None
    return sum(record.pods.values()) if FRAMEWORKS[kind].lead_is_worker else record.pods.get("worker", 0)


def workers_in_run(snapshot: Snapshot, restart: int | None = None) -> int | None:
    """How many workers the ranks had after so many restarts, or else when they last started."""
    workers = full_size(snapshot.ref.kind, snapshot.record)
    agent = snapshot.agent
    if workers is None or agent is None:
        return workers
    ended = (fault.vacant_in_run for fault in agent.faults if fault.restart == restart)
    return workers - next(ended, agent.vacant_in_run)


def vacant_seconds(snapshot: Snapshot, since: float, until: float) -> float:
    """The sum over the job's positions of the time for which each had no worker.

    :param since: when enough pods ran. The ranks start later, and the agent counts from then.
    """
    agent = snapshot.agent
    if agent is None or agent.started_at is None:
        return 0
    at_first = agent.faults[0].vacant_in_run if agent.faults else agent.vacant_in_run
    return at_first * max(0, agent.started_at - since) + agent.vacancies.seconds(until)


def staying(snapshot: Snapshot) -> list[Pod]:
    """The pods that nobody is taking away, whether or not they have nodes."""
    left = snapshot.agent.left if snapshot.agent else ()

    def stays(pod: Pod) -> bool:
        is_lost = pod.disruption or pod.node_fault or pod.node_lost_at or pod.name in left
        return not (is_lost or pod.gone or pod.deleted_at or pod.phase == "Failed")

    return [pod for pod in snapshot.pods if stays(pod)]


def can_do_without_the_rest(snapshot: Snapshot) -> bool:
    """Whether the job has ``min_workers``, and that many of its pods have nodes, as does its lead."""
    if snapshot.record.elasticity is None:
        return False
    placed = [pod for pod in staying(snapshot) if pod.node]
    has_lead = any(pod.role == snapshot.roles.lead for pod in placed)
    return has_lead and len(placed) >= snapshot.record.needed_pods
