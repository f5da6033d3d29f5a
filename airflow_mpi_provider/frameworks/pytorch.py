"""PyTorch, and JAX: equal pods, whose ranks find each other by the variables that torchrun would set."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from airflow_mpi_provider.agent.probe import LAUNCH_VARIABLE, UNDECIDED
from airflow_mpi_provider.frameworks import launchers, min_workers, rendezvous, torchrun
from airflow_mpi_provider.frameworks.base import Framework
from airflow_mpi_provider.job.launch_plan import LaunchPlan, Proof, RolePlan, Site, Start
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest
from airflow_mpi_provider.job.spec.pod_options import ProgramRole
from airflow_mpi_provider.job.spec.problems import Problem
from airflow_mpi_provider.job.spec.values import Count, any_case

_MAX_PORT = 65535

# Values are templates, which the agent fills for each process.
_OF_A_RANK = {
    "RANK": "{rank}",
    "WORLD_SIZE": "{size}",
    "LOCAL_RANK": "{local_rank}",
    "LOCAL_WORLD_SIZE": "{local_size}",
    "GROUP_RANK": "{pod}",
    "GROUP_WORLD_SIZE": "{pods}",
    "ROLE_NAME": "default",
    "ROLE_RANK": "{rank}",
    "ROLE_WORLD_SIZE": "{size}",
    "TORCHELASTIC_RUN_ID": "{job}",
    "TORCHELASTIC_RESTART_COUNT": "{restarts}",
    "TORCHELASTIC_USE_AGENT_STORE": "False",
    "JAX_COORDINATOR_ADDRESS": "{endpoint}",
    "JAX_NUM_PROCESSES": "{size}",
    "JAX_PROCESS_ID": "{rank}",
    # A torchrun that a script hides from us then joins the others, instead of training alone.
    "PET_NNODES": "{size}",
    "PET_NODE_RANK": "{rank}",
}
_OF_A_POD = {
    "RANK": "{pod}",
    "WORLD_SIZE": "{size}",
    "PET_NNODES": "{pods}",
    "PET_NODE_RANK": "{pod}",
    "PET_RDZV_ENDPOINT": "{endpoint}",
}
_OF_BOTH = {
    "MASTER_ADDR": "{address}",
    "NODE_RANK": "{pod}",
    "PET_MASTER_ADDR": "{address}",
    "PET_MASTER_PORT": "{port}",
    "PET_RDZV_ID": "{job}",
}
_OF_AN_ELASTIC_MANIFEST = {name: text for name, text in _OF_A_POD.items() if name.startswith("PET_")}
"""They replace the controller's, so that torchrun begins at once with the pods that take part in the run."""
_PORT = {"MASTER_PORT": "{port}"}
_WITHOUT_DEVICES = {"ACCELERATE_USE_CPU": "{without_devices}"}
"""Without it, each rank of Accelerate or Hugging Face's Trainer would train alone on a CPU."""


class PyTorchSpec(JobSpec):
    kind: Literal["pytorch"] = "pytorch"
    workers: Count = 1
    min_workers: Count | None = None
    slots_per_worker: Count | None = None
    worker: ProgramRole | None = None
    launch: Annotated[Literal["auto", "per_rank", "per_pod"], any_case("auto", "per_rank", "per_pod")] = (
        "auto"
    )
    independent_ranks: bool = False

    roles = ("worker",)
    counts = ("workers", "slots_per_worker")

    def groups(self) -> tuple[Group, ...]:
        master, worker = (
            self._group(role, computes=True).with_role(self.worker) for role in ("master", "worker")
        )
        worker = replace(worker, replicas=self.workers - 1, first_index=1)
        if self.manifest:
            # Each pod's RANK has to stand in its own spec, where $(RANK) and sidecars can read it.
            worker = replace(worker, separate_jobs=True)
            if self.manifest.source(master):
                worker = replace(worker, first_index=0)
            else:
                master = replace(master, name="worker")  # Worker 0 leads, as under its controller.
        master, *workers = self._on_templates((master, [self.worker]), (worker, [self.worker]))
        groups = (replace(master, name="master"), *workers)
        return tuple(group.with_slots(self.slots_per_worker) for group in groups if group.replicas)

    @property
    def elastic(self) -> bool:
        return False

    @property
    def optional_workers(self) -> int:
        return min_workers.optional_workers(self.workers, self.min_workers)

    @property
    def processes(self) -> int:
        return sum(group.replicas * group.slots for group in self.groups())

    def start(self, group: Group) -> Start:
        """Whether the group's command runs once for each rank, or once in each pod."""
        if self.launch != "auto":
            return Start.PER_POD if self.launch == "per_pod" else Start.PER_RANK
        line = self.line(group)
        has_launcher = torchrun.calls_in_container(line) or launchers.Command(self, line).starts_launcher
        return Start.PER_POD if has_launcher else Start.PER_RANK

    @property
    def warnings(self) -> list[str]:
        if self.manifest:
            return super().warnings
        group = self.groups()[0]
        ours = _OF_BOTH | (_OF_A_POD if self.start(group) is Start.PER_POD else _OF_A_RANK)
        replaced = ", ".join(name for name in group.env_vars if name in ours)
        warning = f"The job sets {replaced} itself, so that its ranks find each other. Yours is not used."
        return [*super().warnings, *([warning] if replaced else [])]

    def problems(self) -> Iterator[Problem]:
        yield from min_workers.problems(self, self.workers, self.min_workers)
        if self.manifest:
            yield from self._manifest_problems(self.manifest)
            return
        if self.backoff_limit:
            yield Problem(
                "backoff_limit", "PyTorch's ranks start together; use restart_on, or the task's retries"
            )
        if self.command is None:
            yield Problem("command", "is required: what each rank runs")
        for name in ("command", "args"):
            if getattr(self.worker, name, None) is not None:
                yield Problem(f"worker.{name}", f"all ranks run the same; give it as the job's {name}")
        if launcher := launchers.mpi_launcher(self.program):
            text = (
                f"a PyTorch job must not start {launcher}. Run the script itself, as in `python train.py`, "
                "or use MPIJobOperator"
            )
            yield Problem("command", text)
        for pods in dict.fromkeys((self.workers, self.workers - self.optional_workers)):
            yield from self._splitting_problems(pods)

    def _splitting_problems(self, pods: int) -> Iterator[Problem]:
        splitting = [list(torchrun.splitting(each, pods)) for each in torchrun.calls(self.program)]
        # One torchrun may prepare something in each pod, before another joins them all.
        if splitting and all(splitting) and not self.independent_ranks:
            for option in splitting[0]:
                text = torchrun.split_message(option, pods)
                yield Problem("command", text, ("command", "args", "workers", "independent_ranks"))

    def _manifest_problems(self, manifest: ParsedManifest) -> Iterator[Problem]:
        if self.launch == "per_rank":
            yield Problem("launch", "a manifest's command runs once in each pod; use auto or per_pod")
        # A TrainJob may leave its size to its runtime.
        if "workers" in self.model_fields_set and not self.independent_ranks:
            yield from rendezvous.problems(manifest, self.groups())


def _launch_plan(spec: PyTorchSpec, site: Site) -> LaunchPlan:
    groups = spec.groups()
    commands = [launchers.Command(spec, line) for line in dict.fromkeys(map(spec.line, groups))]
    earlier_steps = tuple(step for command in commands for step in command.earlier_steps)
    replaces_python_path = any(command.replaces_python_path for command in commands)
    proof = Proof(spec.independent_ranks, earlier_steps, replaces_python_path)
    if spec.manifest:
        return LaunchPlan(
            {group.name: _as_in_manifest(spec, spec.manifest, group, site) for group in groups},
            custom_launcher=True,
            # A rendezvous outside the job stays closed, and only a new attempt has a new id for it.
            restarts_in_place=not rendezvous.outlives_run(spec.manifest),
            proof=proof,
        )
    group = groups[0]
    start = spec.start(group)
    role = _role(spec, start, site)
    with_launcher = None
    if _may_find_launcher(spec, start):
        role = replace(role, variables={**role.variables, LAUNCH_VARIABLE: UNDECIDED})
        with_launcher = _role(spec, Start.PER_POD, site)
    roles = {each.name: role for each in groups}
    return LaunchPlan(roles, proof=proof, with_launcher=with_launcher, port=_own_port(group))


def _may_find_launcher(spec: PyTorchSpec, start: Start) -> bool:
    """Only the probe can see a launcher that a Python program starts, or a script in the image or in git.

    With one rank in each pod the command runs once there anyway.
    """
    is_open = spec.launch == "auto" and start is Start.PER_RANK and not spec.independent_ranks
    return is_open and spec.inspect_ranks and spec.groups()[0].slots > 1


def _own_port(group: Group) -> int | None:
    variable = group.env_vars.get("MASTER_PORT")
    text = (variable.value or "").strip() if variable else ""
    return int(text) if text.isdecimal() and len(text) <= 5 and 0 < int(text) <= _MAX_PORT else None


def _role(spec: PyTorchSpec, start: Start, site: Site) -> RolePlan:
    group = spec.groups()[0]
    variables = _OF_BOTH | {"AIRFLOW_MPI_NP": "{size}"}
    defaults = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        # Gloo would look the pod's host name up, and fall back to loopback.
        "GLOO_SOCKET_IFNAME": "{interface}",
        # torchrun's c10d rendezvous would hand out a host name, which need not resolve.
        "PET_LOCAL_ADDR": "{own_address}",
    }
    # A controller's own MASTER_PORT could not be told from one that the image or `setup` has set.
    (variables if site.has_controller else defaults).update(_PORT)
    if not site.has_devices:
        defaults |= _WITHOUT_DEVICES
    if start is Start.PER_POD or group.slots == 1:
        defaults |= _for_launchers(group.slots)
    if start is Start.PER_POD:
        variables |= _OF_A_POD
        defaults["PET_NPROC_PER_NODE"] = str(group.slots)
        defaults |= _for_ranks_below_launchers(site)
    else:
        variables |= _OF_A_RANK | {"TORCHELASTIC_MAX_RESTARTS": str(spec.max_restarts)}
        if group.slots > 1:
            defaults["OMP_NUM_THREADS"] = "1"
        if 1 < group.slots == group.resources.gpus:
            defaults["JAX_LOCAL_DEVICE_IDS"] = "{local_rank}"
    most_ranks = max(spec.slots_per_worker or 0, group.resources.devices)
    return RolePlan(start, spec.program, group.slots, variables, defaults, most_ranks=most_ranks or None)


def _as_in_manifest(spec: PyTorchSpec, manifest: ParsedManifest, group: Group, site: Site) -> RolePlan:
    """Each pod runs its own command once, with the variables that its controller would set."""
    idles = group.role == "worker" and manifest.replica_set(group).only_idles
    start = Start.PER_POD if idles else spec.start(group)
    written = manifest.spec.get("elasticPolicy", {}).get("nProcPerNode", manifest.spec.get("nprocPerNode"))
    stated = spec.slots_per_worker or (int(written) if str(written).isdecimal() else 0)
    with_agent = {} if site.has_devices else dict(_WITHOUT_DEVICES)
    # Pods that run different commands are not the equal machines that a launcher expects.
    if len({each.line for each in spec.groups()}) == 1:
        with_agent |= _for_launchers(stated or group.slots)
    if start is Start.PER_POD and not idles:
        with_agent |= _for_ranks_below_launchers(site)
    if spec.optional_workers:
        with_agent["PET_LOCAL_ADDR"] = "{own_address}"
    return RolePlan(
        start=start,
        program=group.program,
        variables=_OF_AN_ELASTIC_MANIFEST if spec.optional_workers else {},
        with_agent=with_agent,
        decides=not idles,
        most_ranks=max(stated, group.resources.devices) or None,
    )


def _for_launchers(slots: int) -> dict[str, str]:
    return {
        "NNODES": "{pods}",
        "NODE_RANK": "{pod}",
        "NPROC_PER_NODE": str(slots),
        LAUNCH_VARIABLE: f"{{pod}} {{pods}} {slots} {{address}} {{port}}",
    }


def _for_ranks_below_launchers(site: Site) -> dict[str, str]:
    """These make a launcher start its ranks under the agent, and leave them their time to save."""
    return {"PYTHON_EXEC": site.torchrun_rank_script, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(site.grace)}


PYTORCH = Framework(
    name="pytorch",
    spec=PyTorchSpec,
    launch_plan=_launch_plan,
    container="pytorch",
    lead="master",
    peer_names="MASTER_ADDR",
    lead_is_worker=True,
)
