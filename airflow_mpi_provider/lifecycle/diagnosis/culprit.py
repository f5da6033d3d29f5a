"""Which process failed first. Once one has, the others fail too, and usually more loudly."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from airflow_mpi_provider.lifecycle.diagnosis.endings import Ending, find_endings, find_hosts, signal_behind
from airflow_mpi_provider.lifecycle.diagnosis.symptoms import AFTERMATH
from airflow_mpi_provider.lifecycle.diagnosis.tracebacks import Raised, find_raised
from airflow_mpi_provider.lifecycle.diagnosis.transcript import Transcript
from airflow_mpi_provider.lifecycle.snapshot import Pod, Snapshot

SIGKILL = 9
_SIGTERM = 15


@dataclass(frozen=True)
class Culprit:
    rank: int | None = None
    pod: Pod | None = None
    host: str | None = None
    code: int | None = None
    signal: int | None = None
    raised: Raised | None = None


def failed_rank(snapshot: Snapshot, transcript: Transcript) -> Culprit | None:
    """The rank that brought down the launcher whose output this is."""
    endings = find_endings(transcript)
    exceptions = find_raised(transcript.lines)
    ending = _first_ending(endings, exceptions)
    raised = first_raised(exceptions)
    if ending is None:
        return raised_by(snapshot, transcript, raised) if raised and raised.rank is not None else None

    own = first_raised(e for e in exceptions if e.rank in (ending.rank, None) or ending.rank is None)
    if own and ending.signal == SIGKILL:
        # Whatever it printed, it lived until it was killed, and a launcher kills only once a rank has failed.
        own = None
    elif raised and raised.rank is not None and _precedes(raised, own, ending):
        return raised_by(snapshot, transcript, raised, endings)

    rank = own.rank if own and ending.rank is None else ending.rank
    same = [ending, *(other for other in endings if rank is not None and other.rank == rank)]
    host = next((other.host for other in same if other.host), None) or _host_of(rank, transcript)
    code = next((other.code for other in same if other.code is not None), None)
    signal = ending.signal or signal_behind(code)
    return Culprit(rank, _pod_at(snapshot, host), host, None if ending.signal else code, signal, own)


def raised_by(
    snapshot: Snapshot, transcript: Transcript, raised: Raised, endings: Sequence[Ending] = ()
) -> Culprit:
    host = _host_of(raised.rank, transcript)
    codes = (e.code for e in endings if e.rank == raised.rank and e.code is not None and e.signal is None)
    return Culprit(raised.rank, _pod_at(snapshot, host), host, next(codes, None), raised=raised)


def first_raised(exceptions: Iterable[Raised]) -> Raised | None:
    return min(exceptions, key=lambda raised: (_is_aftermath(raised), raised.position), default=None)


def _is_aftermath(raised: Raised) -> bool:
    return bool(AFTERMATH.search(raised.text))


def _first_ending(endings: list[Ending], exceptions: list[Raised]) -> Ending | None:
    bystanders = {raised.rank for raised in exceptions if raised.rank is not None and _is_aftermath(raised)}
    return min(
        endings,
        key=lambda ending: (ending.signal == _SIGTERM, ending.rank in bystanders, ending.position),
        default=None,
    )


def _precedes(raised: Raised, own: Raised | None, ending: Ending) -> bool:
    """Whether another rank's exception explains this ending. A rank that raised can be slow to exit."""
    if raised is own or _is_aftermath(raised):
        return False
    return own is not None or ending.signal == _SIGTERM


def _host_of(rank: int | None, transcript: Transcript) -> str | None:
    return None if rank is None else find_hosts(transcript).get(rank)


def _pod_at(snapshot: Snapshot, host: str | None) -> Pod | None:
    """The pod that MPI calls ``host``; failing that, the only one in which a rank can have run."""
    facts = snapshot.ref.facts
    hosting = snapshot.with_role(*facts.idle) or snapshot.with_role(facts.lead)
    if host:
        short = host.partition(".")[0]
        named = [pod for pod in snapshot.pods if short in (pod.name, pod.hostname.partition(".")[0])]
        if named:
            # A pod that was replaced shares its host name with its successor.
            return max(named, key=lambda pod: pod.created_at)
        # With the host's network, a pod has its node's name.
        hosting = [pod for pod in hosting if pod.node.partition(".")[0] == short] or hosting
    elif snapshot.ref.kind == "chainer":
        hosting = list(snapshot.pods)
    return hosting[0] if len(hosting) == 1 else None
