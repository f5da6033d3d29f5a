"""PyTorch, and JAX: equal pods, whose ranks find each other by the variables that torchrun would set."""

import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from airflow_mpi_provider.frameworks import devices, pytorch_variables, rendezvous, torchrun
from airflow_mpi_provider.frameworks.base import Framework, Machine, Network
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec, Ssh
from airflow_mpi_provider.job.spec.pod_options import ProgramRole
from airflow_mpi_provider.job.spec.problems import Problem
from airflow_mpi_provider.job.spec.values import Count
from airflow_mpi_provider.job.stored.tracking import Record
from airflow_mpi_provider.kubernetes.render import dns, wrapper
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods
from airflow_mpi_provider.kubernetes.transports.agent import Agent

_OTHER_LAUNCHER = re.compile(
    r"(mpirun|mpiexec|horovodrun|deepspeed|accelerate launch|accelerate[.-](commands\.)?launch)(\.\w+)?( |$)"
)
_OWN_LOGS = {"r", "redirects", "t", "tee", "local-ranks-filter", "local-rank-filter"}
"""torchrun's options with which it has to see its ranks' output itself."""
_PEER_WAIT = 200
"""Seconds for which training-operator's workers wait for the master's name."""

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


class PyTorch(Framework):
    name = "pytorch"
    spec = PyTorchSpec
    container = "pytorch"
    lead = "master"
    success_roles: ClassVar[tuple[str, ...]] = ("master",)
    host_roles: ClassVar[tuple[str, ...]] = ("worker",)
    lead_hosts_ranks = True
    peer_names = "MASTER_ADDR"
    can_retry_pods = False

    def for_job(self, record: Record) -> Framework:
        return self if record.agent else _SEPARATE_PODS

    def uses_agent(self, spec: PyTorchSpec, network: Network) -> bool:
        return spec.manifest is None

    def configure(self, context: RenderContext, all_pods: Sequence[Pods], network: Network) -> list[Manifest]:
        spec, (master, *workers) = context.spec, all_pods
        assert isinstance(spec, PyTorchSpec)
        if spec.manifest:
            for pods in all_pods:
                wrapper.wrap(pods, "lead", pods.group.program)
            return [wrapper.config_map(context, all_pods, _manifest_waits(context, all_pods), {})]
        listing = dns.settings(context, all_pods) if network.lists_pods else {}
        accelerated = bool(devices.extended_resources(master)) or devices.may_have_unlisted_devices(master)
        defaults = _defaults(spec, accelerated=accelerated)
        if (options := spec.torchrun) is not None:
            defaults["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(wrapper.grace(all_pods))
            if _OWN_LOGS.isdisjoint(options):
                defaults["PYTHON_EXEC"] = f"{wrapper.HOME}/torchrun_rank.sh"
        for pods in all_pods:
            # torchrun's c10d rendezvous would hand out a host name, which need not resolve.
            pods.default_env({"PET_LOCAL_ADDR": {"fieldRef": {"fieldPath": "status.podIP"}}})
        # The manifest shows the command as one would type it. rank.sh has it from the settings.
        wrapper.wrap(master, "lead", spec.program)
        for pods in workers:
            wrapper.wrap(pods, "worker")
        ranks = {"variables": _variables(spec), "defaults": defaults, "once_per_pod": options is not None}
        setup = Agent(network, ranks=ranks).configure(context, all_pods, Ssh())
        settings = {**setup.settings, **listing, "program": shlex.join(spec.program)}
        return [wrapper.config_map(context, all_pods, settings, setup.files), *setup.objects]

    def configure_native(self, context: RenderContext, all_pods: Sequence[Pods]) -> None:
        spec = context.spec
        if isinstance(spec, PyTorchSpec) and spec.manifest:
            pytorch_variables.set_variables(context, all_pods, spec.slots_per_worker)

    def run_locally(self, spec: PyTorchSpec, machine: Machine) -> None:
        port, groups = machine.free_port(), spec.groups()
        slots = groups[0].slots
        values: dict[str, Any] = {
            "size": spec.processes,
            "local_size": slots,
            "pods": spec.workers,
            "restarts": 0,
        }
        values |= {"job": port, "address": "127.0.0.1", "port": port, "endpoint": f"127.0.0.1:{port}"}
        values |= {"interface": "lo0" if sys.platform == "darwin" else "lo"}
        per_pod = slots if spec.torchrun is None else 1
        for index in range(spec.workers * per_pod):
            own = values | {"rank": index, "pod": index // per_pod, "local_rank": index % per_pod}
            variables, defaults = (
                {name: text.format_map(own) for name, text in each.items()}
                for each in (_variables(spec), _defaults(spec, accelerated=bool(groups[0].resources.gpus)))
            )
            group = replace(groups[0], role="worker" if index else "master", program=spec.program)
            machine.run(group, index, variables, defaults, index if spec.torchrun is None else None)


class _SeparatePods(PyTorch):
    """Without the agent each pod runs the program itself, and prints and exits for itself."""

    success_roles = ("master", "worker")
    host_roles = ()


_SEPARATE_PODS = _SeparatePods()


def _manifest_waits(context: RenderContext, all_pods: Sequence[Pods]) -> dict[str, str | int]:
    """The settings by which a manifest's pods wait for each other's names."""
    assert context.spec.manifest is not None
    if "elasticPolicy" in context.spec.manifest.spec:
        # torchrun would begin without a pod that is late, as soon as it has minReplicas.
        return dns.peer_settings(context, all_pods, patience=_PEER_WAIT)
    return dns.peer_settings(context, all_pods, lead_patience=_PEER_WAIT)


def _variables(spec: PyTorchSpec) -> dict[str, str]:
    common = _OF_BOTH | {"AIRFLOW_MPI_NP": str(spec.processes)}
    if spec.torchrun is None:
        return common | _OF_A_RANK | {"TORCHELASTIC_MAX_RESTARTS": str(spec.max_restarts)}
    return common | _OF_A_TORCHRUN


def _defaults(spec: PyTorchSpec, *, accelerated: bool) -> dict[str, str]:
    group = spec.groups()[0]
    defaults = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        # Gloo would look the pod's host name up, and fall back to loopback.
        "GLOO_SOCKET_IFNAME": "{interface}",
    }
    if spec.torchrun is not None:
        defaults["PET_NPROC_PER_NODE"] = str(group.slots)
    elif group.slots > 1:
        defaults["OMP_NUM_THREADS"] = "1"
        if group.slots == group.resources.gpus:
            defaults["JAX_LOCAL_DEVICE_IDS"] = "{local_rank}"
    if not accelerated:
        # Without it, each rank of Accelerate or Hugging Face's Trainer trains alone on a CPU, and succeeds.
        defaults["ACCELERATE_USE_CPU"] = "true"
    return defaults
