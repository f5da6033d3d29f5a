"""PyTorch, and JAX: equal pods, whose ranks find each other by the variables that torchrun would set."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from airflow_mpi_provider.frameworks import rendezvous, torchrun
from airflow_mpi_provider.frameworks.base import Framework
from airflow_mpi_provider.job.launch_plan import LaunchPlan, RolePlan, Site, Start
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest
from airflow_mpi_provider.job.spec.pod_options import ProgramRole
from airflow_mpi_provider.job.spec.problems import Problem
from airflow_mpi_provider.job.spec.values import Count

_OTHER_LAUNCHER = re.compile(
    r"(mpirun|mpiexec|horovodrun|deepspeed|accelerate launch|accelerate[.-](commands\.)?launch)(\.\w+)?( |$)"
)
_OWN_LOGS = {"r", "redirects", "t", "tee", "local-ranks-filter", "local-rank-filter"}
"""torchrun's options with which it has to see its ranks' output itself."""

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
_OF_A_TORCHRUN = {"PET_NNODES": "{pods}", "PET_NODE_RANK": "{pod}", "PET_RDZV_ENDPOINT": "{endpoint}"}
_OF_BOTH = {
    "MASTER_ADDR": "{address}",
    "MASTER_PORT": "{port}",
    "NODE_RANK": "{pod}",
    "PET_MASTER_ADDR": "{address}",
    "PET_MASTER_PORT": "{port}",
    "PET_RDZV_ID": "{job}",
}


class PyTorchSpec(JobSpec):
    kind: Literal["pytorch"] = "pytorch"
    workers: Count = 1
    slots_per_worker: Count | None = None
    worker: ProgramRole | None = None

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
    def processes(self) -> int:
        return sum(group.replicas * group.slots for group in self.groups())

    @property
    def torchrun(self) -> torchrun.Options | None:
        """The options of the torchrun that ``command`` starts, if it starts one."""
        return next(iter(torchrun.calls(self.program)), None)

    def problems(self) -> Iterator[Problem]:
        if self.manifest:
            # A TrainJob may leave its size to its runtime.
            if "workers" in self.model_fields_set:
                yield from rendezvous.problems(self.manifest, self.groups())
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
        for line in torchrun.launches(self.program):
            if other := _OTHER_LAUNCHER.match(" ".join(line)):
                text = (
                    f"this is what each rank runs, so it must not start {other[1]}. Run the script itself, "
                    "as in `python train.py`: it gets the variables that a launcher would set"
                )
                yield Problem("command", text)
        for option in torchrun.splitting(self.torchrun or {}, self.workers):
            text = torchrun.split_message(option, self.workers)
            yield Problem("command", text, ("command", "args", "workers"))


def _launch_plan(spec: PyTorchSpec, site: Site) -> LaunchPlan:
    groups = spec.groups()
    if spec.manifest:
        return LaunchPlan(
            {group.name: _as_in_manifest(spec.manifest, group, site) for group in groups},
            custom_launcher=True,
            # A rendezvous outside the job stays closed, and only a new attempt has a new id for it.
            restarts_in_place=not rendezvous.outlives_run(spec.manifest),
        )
    role = RolePlan(
        start=Start.PER_RANK if spec.torchrun is None else Start.PER_POD,
        program=spec.program,
        ranks=groups[0].slots,
        variables=_variables(spec),
        defaults=_defaults(spec, site),
    )
    return LaunchPlan({group.name: role for group in groups})


def _as_in_manifest(manifest: ParsedManifest, group: Group, site: Site) -> RolePlan:
    """Each pod runs its own command once, with the variables that its controller would set."""
    calls = torchrun.calls_in_container(group.line)
    idles = group.role == "worker" and manifest.replica_set(group).only_idles
    return RolePlan(
        start=Start.PER_POD if calls or idles else Start.PER_RANK,
        program=group.program,
        with_agent=_showing_ranks(calls[0], site) if calls else {},
        decides=not idles,
    )


def _showing_ranks(options: torchrun.Options, site: Site) -> dict[str, str]:
    """The variable that makes torchrun start its ranks under the agent."""
    return {"PYTHON_EXEC": site.torchrun_rank_script} if _OWN_LOGS.isdisjoint(options) else {}


def _variables(spec: PyTorchSpec) -> dict[str, str]:
    common = _OF_BOTH | {"AIRFLOW_MPI_NP": str(spec.processes)}
    if spec.torchrun is None:
        return common | _OF_A_RANK | {"TORCHELASTIC_MAX_RESTARTS": str(spec.max_restarts)}
    return common | _OF_A_TORCHRUN


def _defaults(spec: PyTorchSpec, site: Site) -> dict[str, str]:
    group = spec.groups()[0]
    defaults = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        # Gloo would look the pod's host name up, and fall back to loopback.
        "GLOO_SOCKET_IFNAME": "{interface}",
        # torchrun's c10d rendezvous would hand out a host name, which need not resolve.
        "PET_LOCAL_ADDR": "{own_address}",
    }
    if spec.torchrun is not None:
        defaults["PET_NPROC_PER_NODE"] = str(group.slots)
        defaults["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(site.grace)
        defaults |= _showing_ranks(spec.torchrun, site)
    elif group.slots > 1:
        defaults["OMP_NUM_THREADS"] = "1"
        if group.slots == group.resources.gpus:
            defaults["JAX_LOCAL_DEVICE_IDS"] = "{local_rank}"
    if not site.has_devices:
        # Without it, each rank of Accelerate or Hugging Face's Trainer trains alone on a CPU, and succeeds.
        defaults["ACCELERATE_USE_CPU"] = "true"
    return defaults


PYTORCH = Framework(
    name="pytorch",
    spec=PyTorchSpec,
    launch_plan=_launch_plan,
    container="pytorch",
    lead="master",
    peer_names="MASTER_ADDR",
)
