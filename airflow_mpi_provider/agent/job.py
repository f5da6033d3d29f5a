"""What the agent is told of its job: the contents of agent.json. Times are seconds."""

from __future__ import annotations

import json
from typing import Mapping, NamedTuple, Sequence

from .budget import Budget

FENCE_SILENCE = 14.0
"""Seconds of silence after which a worker kills its ranks, since others may be about to take their place.

A cut of 10 s looks up to 12.5 s long, with the wait for a heartbeat before it and a new connection after it.
"""
LOST_SILENCE = 15.0
"""Seconds of silence after which the lead treats a worker as lost."""
LEAD_LOST_SILENCE = 17.0
"""Seconds of silence after which a worker ends, which tells Airflow that the lead is lost."""
SERVICE_PORTS = 32
"""How many named ports our Services have. A port's name comes round only after a cache has forgotten it."""

# Who starts a role's program, and how often in each pod.
PER_RANK = "per-rank"
PER_POD = "per-pod"
BY_LAUNCHER = "by-launcher"

_SHORTEST_READING_SECONDS = 2.0
_RANKS_READ_A_SECOND = 100
"""A large job is read less often, so that its lead stays under 1% of a core."""
_LISTS_OF_ROLES = ("roles", "roles_with_launcher")


class Role(NamedTuple):
    """A group of identical pods. Their program is their agent's arguments."""

    name: str
    pods: int
    ranks: int
    """How many ranks each pod has."""
    start: str
    decides: bool = True
    """The job succeeds only when this role's program has."""
    variables: Mapping[str, str] = {}
    """The values are templates, which `pod.Pod` fills for each process."""
    defaults: Mapping[str, str] = {}
    """Like ``variables``, for those that the pod does not have already."""
    first_number: int = 0
    """The number that ends the first pod's host name."""
    first_index: int = 0
    """The first pod's ``{index}``."""
    owns_shared_memory: bool = False
    """``/dev/shm`` is a volume of ours, which nothing outside the container uses."""
    most_ranks: int | None = None
    """The slots or devices that the task has asked for in each pod, if it has asked."""
    asks_for_gpus: bool = False
    has_checkpoints: bool = False
    """Its pods mount the volume of ``checkpoints``."""


class Job(NamedTuple):
    name: str
    roles: Sequence[Role]
    """The lead's role comes first."""
    lead_host: str = ""
    """The lead's name in DNS. If leads are replaced, it is that of their Service."""
    port: int = 0
    ranks_port: int = 0
    """Where the ranks meet, if the user has chosen. Otherwise each run gets a free port."""
    key_file: str = ""
    domain: str = ""
    """The domain under which the pods' host names resolve."""
    own_names: Sequence[str] = ()
    """The names in DNS that a worker waits for before it dials. ``{host}`` stands for its host name."""
    transport: str = ""
    """How the lead calls workers that do not dial it by themselves, for the log."""
    expects_dials: bool = True
    """They dial by themselves unless their controller gives the lead no name."""
    by_kubectl: bool = False
    """The launcher reaches workers with ``kubectl exec``."""
    grace: float = 30
    start_timeout: float | None = None
    """How long the pods wait for one another."""
    run_limit: float | None = None
    stall_limit: float | None = None
    idle_limit: float | None = None
    metric_limits: Mapping[str, Sequence[float | None]] = {}
    """The fields of a `limits.Bounds`, by the metrics' names."""
    progress_pattern: str | None = None
    metric_patterns: Mapping[str, str] = {}
    restart_on: Sequence[str | int] = ()
    budget: Budget = Budget()
    """As earlier attempts have left it."""
    replaces_workers: bool = False
    """A worker's Job makes another pod when that worker is told to stop."""
    renumbers_workers: bool = False
    """That pod may have a new index, and takes the position that is vacant."""
    replaces_lead: bool = False
    """The lead's Job makes another pod when the lead has handed over to it."""
    leaves_nodes: bool = False
    """A task waits for the job, and has a pod started on another node for any that the lead gives up."""
    optional_workers: int = 0
    """How many positions may be vacant in a run: ``workers`` less ``min_workers``."""
    keeps_workers: bool = False
    """Workers stay when the lead has ended."""
    keeps_programs: bool = False
    """A worker's program that still runs when the job has succeeded is left to end by itself."""
    backoff_limit: int = 0
    """How often the lead's pod is made again after a failure."""
    custom_launcher: bool = False
    """The ranks' launcher is the user's own, and may go on after a rank has failed."""
    elastic: bool = False
    """The launcher finds the workers itself, and goes on without one that is lost."""
    launched_ranks: int | None = None
    """How many ranks our own launcher starts, if they need it for nothing else."""
    inspects_ranks: bool = True
    checks_gpus: bool = True
    needs_proof: bool = False
    """Its ranks are PyTorch's, and the job fails if their probes show that they do not work together."""
    independent_ranks: bool = False
    earlier_steps: Sequence[str] = ()
    """The scripts and modules that the command runs before its last program."""
    replaces_python_path: bool = False
    """The command sets PYTHONPATH anew, and so would leave the probe out."""
    roles_with_launcher: Sequence[Role] = ()
    """These take the place of ``roles`` if the command turns out to start a launcher."""
    prints_in_pods: bool = False
    """Each pod's log has its own output. Otherwise the lead's log has all of it."""
    alone: bool = False
    """Other pods may lack the agent, so each pod leads only itself and Airflow judges the whole."""
    shortest_run: float = 0
    """How long a pod that is alone stays, so that the others can look up its name."""
    in_cluster: bool = True
    secret_mounts: Sequence[str] = ()
    """The files and folders that come from Secrets, among them each entry of ``files``."""
    training_folder: str = ""
    """The folder on the volume of ``checkpoints`` whose subfolder ``checkpoints`` the program writes to."""
    checkpoints_source: str = ""
    """How messages name that volume, such as ``claim models``."""
    scripts: str = "/etc/airflow-mpi"
    folder: str = "/run/airflow-mpi"
    termination_log: str = "/dev/termination-log"

    @property
    def has_launcher(self) -> bool:
        return self.roles[0].start == BY_LAUNCHER

    @property
    def tends_checkpoints(self) -> bool:
        """A pod that is alone cannot know whether another pod's ranks are saving."""
        return bool(self.training_folder) and not self.alone

    @property
    def reading_seconds(self) -> float:
        """The time between a pod's readings."""
        ranks = sum(role.pods * max(1, role.ranks) for role in self.roles)
        return max(_SHORTEST_READING_SECONDS, ranks / _RANKS_READ_A_SECOND)

    def reads_gpus(self, role: Role) -> bool:
        """A launcher's pod may see all GPUs of its node, and uses none."""
        return role.ranks > 0 and (self.checks_gpus or self.idle_limit is not None)

    def with_launcher(self) -> Job:
        return self._replace(roles=self.roles_with_launcher or self.roles, roles_with_launcher=())

    def without(self, vacant_roles: Sequence[int]) -> Job:
        """The job as one run sees it, which lacks a pod for each of these indexes into ``roles``."""
        roles = [role._replace(pods=role.pods - vacant_roles.count(n)) for n, role in enumerate(self.roles)]
        absent_ranks = sum(self.roles[number].ranks for number in vacant_roles)
        launched_ranks = self.launched_ranks and self.launched_ranks - absent_ranks
        return self._replace(roles=roles, launched_ranks=launched_ranks)

    def to_json(self) -> str:
        roles = {name: [role._asdict() for role in getattr(self, name)] for name in _LISTS_OF_ROLES}
        return json.dumps({**self._asdict(), **roles})

    @classmethod
    def from_json(cls, text: str) -> Job:
        fields = json.loads(text)
        for name in _LISTS_OF_ROLES:
            fields[name] = [Role(**role) for role in fields[name]]
        fields["budget"] = Budget(*fields["budget"])
        return cls(**fields)
