"""The judge's verdict on a job's program, and the pod that it blames.

Where the agent has judged the run, its verdict stands. Otherwise a pod's last output is read into the same
events, and given to the same judge.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from airflow_mpi_provider.agent import culprits, events, judge
from airflow_mpi_provider.agent.events import Culprit, Hang, Mistake
from airflow_mpi_provider.agent.output.findings import read_findings
from airflow_mpi_provider.agent.output.rank_output import RankOutput, split_by_rank
from airflow_mpi_provider.kubernetes.states.snapshot import Container, Pod, Snapshot
from airflow_mpi_provider.runner.logs import format_1

Output = Mapping[str, Sequence[str]]
"""The last lines of pods, by their names."""


@dataclass(frozen=True)
class Account:
    """What is known of how one pod's program, or the whole job's, has ended."""

    output: RankOutput
    culprit: Culprit | None = None
    """None if no process below the pod's own program is known to have failed."""
    hang: Hang | None = None
    is_hardware: bool = False
    mistake: Mistake | None = None
    memory_peaks: Mapping[str, int] = field(default_factory=dict)
    """The most bytes that some of the job's pods have held."""


def with_blamed_pods(snapshot: Snapshot) -> Snapshot:
    """The snapshot with a stand-in for each worker that the agent blames and that no longer exists."""
    told = snapshot.agent.verdict if snapshot.agent else None
    if told is None or not snapshot.roles.hosting:
        return snapshot
    known = {pod.name for pod in snapshot.pods}
    role = snapshot.roles.hosting[0]
    deleted = (
        Pod(name, uid="", role=role, created_at=0, main=Container(""), node=node, gone=True)
        for name, node in told.nodes.items()
        if name not in known
    )
    return replace(snapshot, pods=(*snapshot.pods, *deleted))


def account_of(
    snapshot: Snapshot, pod: Pod | None, output: Output, *, has_timed_out: bool = False
) -> Account:
    """:param has_timed_out: a time limit has ended the job, and no failure."""
    account = _account_of(snapshot, pod, output, has_timed_out=has_timed_out)
    return replace(account, memory_peaks=snapshot.agent.memory_peaks) if snapshot.agent else account


def _account_of(snapshot: Snapshot, pod: Pod | None, output: Output, *, has_timed_out: bool) -> Account:
    agent = snapshot.agent if pod is snapshot.lead else None
    told = agent.verdict if agent else None
    if told and told.cause not in (events.SUCCESS, events.DISRUPTION):
        hang = told.hang or (agent.hang if agent and told.cause == events.TIME_LIMIT else None)
        is_hardware = told.cause == events.HARDWARE
        return Account(split_by_rank(told.output), told.culprit, hang, is_hardware, told.mistake)
    rank_output, hang = logged(snapshot, pod, output)
    if has_timed_out:
        return Account(rank_output, None, hang or (agent.hang if agent and not told else None))
    verdict = judge.judge(judge.Evidence(read_findings(rank_output)))
    return Account(rank_output, verdict.culprit, hang, verdict.cause == events.HARDWARE)


def logged(snapshot: Snapshot, pod: Pod | None, output: Output) -> tuple[RankOutput, Hang | None]:
    """What a pod's log shows of the last run."""
    lines = output.get(pod.name, ()) if pod else ()
    hang = None
    if format_1.is_used_by(snapshot.record):
        lines, hang = format_1.last_run(lines)
    return split_by_rank(lines), hang


def own_failure(pod: Pod, code: int | None, output: RankOutput) -> Culprit:
    """The pod's own program, which has exited with this code."""
    signal = culprits.signal_of(code)
    if signal == culprits.SIGKILL:
        return Culprit(None, pod.name, code, signal)
    findings = read_findings(output)
    raised = culprits.first_exception(findings.exceptions)
    lines = () if raised else culprits.last_output(findings, Culprit(host=pod.name))
    return Culprit(None, pod.name, code, signal, raised, lines)


def first_of_pods(snapshot: Snapshot, output: Output) -> tuple[Pod, Account] | None:
    """Where each pod has run the program by itself, the one whose process failed of its own accord."""
    pods = [pod for pod in snapshot.pods if pod.name in output]
    suspects: dict[Culprit, tuple[Pod, Account]] = {}
    for pod in sorted(pods, key=lambda pod: pod.main.finished_at or math.inf):
        account = account_of(snapshot, pod, output)
        culprit = account.culprit or own_failure(pod, pod.main.exit_code, account.output)
        if account.culprit and culprit.exit_code is None:
            culprit = replace(culprit, code=pod.main.exit_code)
        if account.culprit or culprit.code or culprit.raised:
            culprit = replace(culprit, host=pod.name)
            suspects[culprit] = pod, replace(account, culprit=culprit)
    return suspects[culprits.first_culprit(list(suspects))] if suspects else None


def pod_at(snapshot: Snapshot, host: str | None) -> Pod | None:
    """The pod that has this name, or that MPI calls so. Failing that, the only one that hosts ranks."""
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
