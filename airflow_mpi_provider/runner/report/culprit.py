"""Which process failed first. Once one has, the others fail too, and usually more loudly."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot
from airflow_mpi_provider.runner.report.known_errors import SECONDARY_ERROR
from airflow_mpi_provider.runner.report.rank_exits import RankExit, find_exits, find_hosts, signal_of
from airflow_mpi_provider.runner.report.rank_output import RankOutput
from airflow_mpi_provider.runner.report.tracebacks import PrintedException, find_exceptions

SIGKILL = 9
_SIGTERM = 15


@dataclass(frozen=True)
class Culprit:
    rank: int | None = None
    pod: Pod | None = None
    host: str | None = None
    code: int | None = None
    signal: int | None = None
    raised: PrintedException | None = None


def failed_rank(snapshot: Snapshot, rank_output: RankOutput) -> Culprit | None:
    """The rank that brought down the launcher whose output this is."""
    exits = find_exits(rank_output)
    exceptions = find_exceptions(rank_output.lines)
    rank_exit = _first_exit(exits, exceptions)
    raised = first_exception(exceptions)
    if rank_exit is None:
        return (
            raised_by(snapshot, rank_output, raised)
            if raised and (raised.rank is not None or raised.host)
            else None
        )

    near = [e for e in exceptions if e.host in (None, rank_exit.host)]
    own = first_exception(e for e in near if e.rank in (rank_exit.rank, None) or rank_exit.rank is None)
    if own and rank_exit.signal == SIGKILL:
        # Whatever it printed, it lived until it was killed, and a launcher kills only once a rank has failed.
        own = None
    elif raised and raised.rank is not None and _precedes(raised, own, rank_exit):
        return raised_by(snapshot, rank_output, raised, exits)

    rank = own.rank if own and rank_exit.rank is None else rank_exit.rank
    same = [rank_exit, *(other for other in exits if rank is not None and other.rank == rank)]
    host = next((other.host for other in same if other.host), None) or _host_of(rank, rank_output)
    code = next((other.code for other in same if other.code is not None), None)
    signal = rank_exit.signal or signal_of(code)
    return Culprit(rank, _pod_at(snapshot, host), host, None if rank_exit.signal else code, signal, own)


def first_of_pods(snapshot: Snapshot, outputs: Mapping[str, RankOutput]) -> Culprit | None:
    """Where each pod runs the program itself, the process that failed of its own accord."""
    found = []
    for pod in (pod for pod in snapshot.pods if pod.name in outputs):
        raised, code = first_exception(find_exceptions(outputs[pod.name].lines)), pod.main.exit_code
        if culprit := failed_rank(snapshot, outputs[pod.name]):
            found.append(replace(culprit, pod=pod, code=culprit.code or (None if culprit.signal else code)))
        elif code or raised:
            found.append(
                Culprit(
                    pod=pod,
                    code=code,
                    signal=signal_of(code),
                    raised=raised if signal_of(code) != SIGKILL else None,
                )
            )

    def order(culprit: Culprit) -> tuple[bool, bool, float]:
        victim = bool(culprit.raised and _is_secondary(culprit.raised))
        return culprit.signal == _SIGTERM, victim, (culprit.pod and culprit.pod.main.finished_at) or math.inf

    return min(found, key=order, default=None)


def raised_by(
    snapshot: Snapshot, rank_output: RankOutput, raised: PrintedException, exits: Sequence[RankExit] = ()
) -> Culprit:
    host = raised.host or _host_of(raised.rank, rank_output)
    codes = (e.code for e in exits if e.rank == raised.rank and e.code is not None and e.signal is None)
    return Culprit(raised.rank, _pod_at(snapshot, host), host, next(codes, None), raised=raised)


def first_exception(exceptions: Iterable[PrintedException]) -> PrintedException | None:
    return min(exceptions, key=lambda raised: (_is_secondary(raised), raised.position), default=None)


def _is_secondary(raised: PrintedException) -> bool:
    return bool(SECONDARY_ERROR.search(raised.text))


def _first_exit(exits: list[RankExit], exceptions: list[PrintedException]) -> RankExit | None:
    secondary = {raised.host or raised.rank for raised in exceptions if _is_secondary(raised)} - {None}
    return min(
        exits,
        key=lambda rank_exit: (
            rank_exit.signal == _SIGTERM,
            not secondary.isdisjoint((rank_exit.rank, rank_exit.host)),
            rank_exit.position,
        ),
        default=None,
    )


def _precedes(raised: PrintedException, own: PrintedException | None, rank_exit: RankExit) -> bool:
    """Whether another rank's exception explains this ending. A rank that raised can be slow to exit."""
    if raised is own or _is_secondary(raised):
        return False
    return own is not None or rank_exit.signal == _SIGTERM


def _host_of(rank: int | None, rank_output: RankOutput) -> str | None:
    return None if rank is None else find_hosts(rank_output).get(rank)


def _pod_at(snapshot: Snapshot, host: str | None) -> Pod | None:
    """The pod that MPI calls ``host``; failing that, the only one in which a rank can have run."""
    roles = snapshot.roles
    candidates = snapshot.with_role(*roles.hosting) or snapshot.with_role(roles.lead)
    if host:
        short = host.partition(".")[0]
        named = [pod for pod in snapshot.pods if short in (pod.name, pod.hostname.partition(".")[0])]
        if named:
            # A pod that was replaced shares its host name with its successor.
            return max(named, key=lambda pod: pod.created_at)
        # With the host's network, a pod has its node's name.
        candidates = [pod for pod in candidates if pod.node.partition(".")[0] == short] or candidates
    elif roles.lead_hosts_ranks:
        candidates = list(snapshot.pods)
    return candidates[0] if len(candidates) == 1 else None
