"""How a job's processes are started. A framework gives this value, and every back end carries it out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from string import Formatter
from typing import NamedTuple

from airflow_mpi_provider._python import StrEnum
from airflow_mpi_provider.agent import job as agent
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.stored.tracking import Attempt, Roles

HOSTFILE = "/etc/mpi/hostfile"
"""The path by which a user's command finds the hostfile, on every back end."""
KNOWN_IN_ADVANCE = frozenset({"index", "lead_host", "lead_port"})
"""The placeholders whose values a pod can have from its creation, and so without the agent."""


class Start(StrEnum):
    PER_RANK = agent.PER_RANK
    PER_POD = agent.PER_POD
    BY_MPIRUN = agent.BY_LAUNCHER


@dataclass(frozen=True)
class RolePlan:
    """What one group of pods runs.

    The values of variables are templates for `str.format`, with these placeholders:

    - ``index``: the pod's number in its role. ``lead_host`` and ``lead_port``: where the first pod listens.
    - ``rank``, ``size``, ``local_rank``, ``local_size``, ``pod`` and ``pods``: the process's position.
    - ``address``, ``port`` and ``endpoint``: the first pod's address, and a port that is free there.
    - ``own_address``, and ``interface``, the network interface that has it.
    - ``job`` and ``restarts``. ``without_devices``: ``true`` if the pod has no accelerator.

    A variable whose value comes out empty stays unset.
    """

    start: Start
    program: tuple[str, ...] = ()
    """Empty leaves it to the pod's template, or to mpirun."""
    ranks: int = 1
    """How many ranks each pod has."""
    variables: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)
    """Like ``variables``, for those that the user has not set."""
    with_agent: Mapping[str, str] = field(default_factory=dict)
    """Like ``defaults``, for those that must stay unset where the agent does not run."""
    decides: bool = True
    """The job succeeds only when this program has. Any other is stopped then, but must not fail before."""
    most_ranks: int | None = None
    """The slots or devices that the task has asked for in each pod. The job fails if more ranks run."""

    @property
    def needs_agent(self) -> bool:
        templates = (*self.variables.values(), *self.defaults.values())
        is_known = all(placeholders(template) <= KNOWN_IN_ADVANCE for template in templates)
        return not is_known or (self.start is Start.PER_RANK and self.ranks > 1)


@dataclass(frozen=True)
class Mpirun:
    """The launcher in the first pod, which starts all ranks and whose exit decides the job."""

    line: tuple[str, ...]
    """The user's own line. Empty if we write it, or if a manifest's template has it."""
    rank_program: tuple[str, ...]
    """What each rank of our own line runs."""


class NamedPort(NamedTuple):
    name: str
    default: int
    """The number, unless the pod's template has a port of this name."""


@dataclass(frozen=True)
class Proof:
    """The agent fails the job if its ranks' probes show that they do not work together under PyTorch."""

    independent_ranks: bool
    earlier_steps: tuple[str, ...]
    """The scripts and modules that the command runs before its last program. They may run alone."""
    replaces_python_path: bool
    """The command sets PYTHONPATH anew, and so would leave the probe out."""


@dataclass(frozen=True)
class LaunchPlan:
    roles: Mapping[str, RolePlan]
    """By the name of the group."""
    mpirun: Mpirun | None = None
    lead_port: NamedPort | None = None
    """Gives ``{lead_port}`` its value in a cluster."""
    custom_launcher: bool = False
    """A launcher of the user's starts the ranks, and may go on after one of them has failed."""
    restarts_in_place: bool = True
    """The program can run a second time in the same pods."""
    proof: Proof | None = None
    with_launcher: RolePlan | None = None
    """What every role becomes if its program, which runs once for each rank, starts a launcher."""
    port: int | None = None
    """The value of ``{port}``, if the user has chosen one."""

    @property
    def needs_agent(self) -> bool:
        """Otherwise the job also runs in an image without Python."""
        return any(role.needs_agent for role in self.roles.values())

    @property
    def lead_speaks_for_all(self) -> bool:
        """Otherwise each pod prints its own output, and can run its program without the others' help."""
        return self.mpirun is not None or self.needs_agent


class Site(NamedTuple):
    """What a back end tells a framework about the place where the job will run."""

    has_devices: bool
    """The pods ask for what may be an accelerator. If not, only each pod can tell whether it has one."""
    grace: int
    """The seconds between SIGTERM and SIGKILL."""
    torchrun_rank_script: str
    """What torchrun is to start in place of Python, so that the agent sees each rank. It is a template."""
    is_loopback: bool = False
    has_controller: bool = False
    """A controller sets its own variables in the pods."""


def placeholders(template: str) -> set[str]:
    return {name for _, name, _, _ in Formatter().parse(template) if name}


def record_roles(
    plan: LaunchPlan, groups: Sequence[Group], lead: str, present: Iterable[str], *, lead_hosts_ranks: bool
) -> Roles:
    """What each role means for the job's verdict.

    :param lead: the role of the first pod.
    :param present: the roles that have pods. A manifest may have some that no group has.
    """
    planned = {group.role: plan.roles[group.name] for group in groups}
    others = [role for role in dict.fromkeys((*planned, *present)) if role != lead]
    if plan.lead_speaks_for_all:
        # A job of one pod is judged like any other of its kind.
        hosting = tuple(others) or ("worker",)
        return Roles(lead=lead, deciding=(lead,), hosting=hosting, lead_hosts_ranks=lead_hosts_ranks)
    deciding = [role for role in others if role not in planned or planned[role].decides]
    return Roles(lead=lead, deciding=(lead, *deciding), lead_hosts_ranks=lead_hosts_ranks)


def agent_role(spec: JobSpec, group: Group, plan: LaunchPlan) -> agent.Role:
    role = agent.Role(group.name, group.replicas, 0, "", first_index=group.first_index)
    role = role._replace(asks_for_gpus=group.resources.gpus > 0)
    role = role._replace(has_checkpoints=spec.checkpoints is not None and group.hosts_ranks)
    return _carrying_out(plan.roles[group.name], role)


def _carrying_out(planned: RolePlan, role: agent.Role) -> agent.Role:
    return role._replace(
        ranks=planned.ranks,
        start=planned.start.value,
        decides=planned.decides,
        variables=planned.variables,
        defaults={**planned.defaults, **planned.with_agent},
        most_ranks=planned.most_ranks,
    )


def agent_job(
    spec: JobSpec, plan: LaunchPlan, name: str, roles: Sequence[agent.Role], attempt: Attempt
) -> agent.Job:
    """The agent's settings, as far as they are the same on every back end."""
    proof = plan.proof if spec.inspect_ranks else None
    with_launcher = plan.with_launcher
    budget = spec.budget(attempt)
    return agent.Job(
        name=name,
        roles=roles,
        run_limit=spec.limits.run,
        stall_limit=spec.limits.stall,
        idle_limit=spec.limits.idle,
        metric_limits=spec.metric_bounds,
        progress_pattern=spec.progress_pattern,
        metric_patterns=spec.metric_patterns,
        restart_on=spec.restart_on,
        budget=budget if plan.restarts_in_place else budget.used_up(),
        custom_launcher=plan.custom_launcher,
        elastic=spec.elastic,
        ranks_port=plan.port or 0,
        inspects_ranks=spec.inspect_ranks,
        checkpoints_source=spec.checkpoints.root.source if spec.checkpoints else "",
        needs_proof=proof is not None,
        independent_ranks=proof is not None and proof.independent_ranks,
        earlier_steps=proof.earlier_steps if proof else (),
        replaces_python_path=proof is not None and proof.replaces_python_path,
        roles_with_launcher=[_carrying_out(with_launcher, role) for role in roles] if with_launcher else (),
    )
