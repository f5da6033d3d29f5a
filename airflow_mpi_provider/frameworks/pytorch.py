"""PyTorch, and JAX: equal pods, whose ranks find each other by the variables that torchrun would set."""

import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, ClassVar, Literal

from airflow_mpi_provider.frameworks.base import Framework, Machine, Network
from airflow_mpi_provider.render import dns, wrapper
from airflow_mpi_provider.render.context import RenderContext
from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.render.pods import Pods
from airflow_mpi_provider.spec.groups import Group
from airflow_mpi_provider.spec.job import JobSpec, Ssh
from airflow_mpi_provider.spec.pod_options import ProgramRole
from airflow_mpi_provider.spec.problems import Problem
from airflow_mpi_provider.spec.shell_line import programs
from airflow_mpi_provider.spec.values import Count
from airflow_mpi_provider.state.tracking import Record
from airflow_mpi_provider.transports.agent import Agent

_TORCHRUN = re.compile(r"torchrun|torch\.distributed\.(run|launch)")
_OTHER_LAUNCHER = re.compile(
    r"(mpirun|mpiexec|horovodrun|deepspeed|accelerate launch|accelerate[.-](commands\.)?launch)(\.\w+)?( |$)"
)
_SCRIPT = re.compile(r".*\.(py|sh)")
_PYTHON = re.compile(r"python[\d.]*")
_FLAGS = re.compile(r"standalone|m|module|no-python|run-path|use-env|virtual-local-rank")
"""torchrun's options that take no value."""
_LOOPBACK = re.compile(r"(localhost|127\.[\d.]+|\[::1\])(:.*)?")

_OWN_LOGS = {"r", "redirects", "t", "tee", "local-ranks-filter", "local-rank-filter"}
"""torchrun's options with which it has to see its ranks' output itself."""
_PORT_NAME = "pytorchjob-port"
_DEFAULT_PORT = 23456
_INDEX = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
_COUNT_FROM_ONE = ("sh", "-c", 'RANK="$$((RANK + 1))"; PET_NODE_RANK=$RANK; exec "$@"', "sh")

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
        if self.manifest and not self.manifest.source(master):
            master = replace(master, name="worker")  # The first of its workers.
        master, *workers = self._on_templates(
            (master, [self.worker]),
            (replace(worker, replicas=self.workers - 1, first_index=1), [self.worker]),
        )
        if self.manifest and workers and not self.manifest.replica_set(workers[0]).main.get("command"):
            # Nothing can run before its ENTRYPOINT to count from 1, so each pod is told its own rank.
            workers = [
                replace(workers[0], name=f"worker-{index}", replicas=1, first_index=index + 1)
                for index in range(self.workers - 1)
            ]
        groups = (replace(master, name="master"), *workers)
        return tuple(group.with_slots(self.slots_per_worker) for group in groups if group.replicas)

    @property
    def elastic(self) -> bool:
        return False

    @property
    def processes(self) -> int:
        return sum(group.replicas * group.slots for group in self.groups())

    @property
    def torchrun(self) -> dict[str, str] | None:
        """The options of the torchrun that ``command`` starts, if it starts one."""
        found = (line[1:] for line in _launches(self.program) if _TORCHRUN.fullmatch(line[0]))
        return next(map(_options, found), None)

    def problems(self) -> Iterator[Problem]:
        if self.manifest:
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
        for line in _launches(self.program):
            if other := _OTHER_LAUNCHER.match(" ".join(line)):
                text = (
                    f"this is what each rank runs, so it must not start {other[1]}. Run the script itself, "
                    "as in `python train.py`: it gets the variables that a launcher would set"
                )
                yield Problem("command", text)
        for option in _splitting(self.torchrun or {}, self.workers):
            text = (
                f"with {option}, torchrun would not join the job's {self.workers} pod(s) into one training. "
                "Drop the option: torchrun learns the pods from its variables"
            )
            yield Problem("command", text, ("command", "args", "workers"))


def _launches(words: Sequence[str]) -> Iterator[Sequence[str]]:
    """Each program of a command line from every word that may start it, past prefixes such as ``uv run``."""
    for line in programs(words):
        for index, word in enumerate(line):
            name, rest = PurePosixPath(word).name, line[index + 1 :]
            if _PYTHON.fullmatch(name):
                options = next((at for at, each in enumerate(rest) if each not in ("-u", "-O", "-B")), 0)
                if len(rest) > options + 1 and rest[options] == "-m":
                    yield rest[options + 1 :]
                break
            if _SCRIPT.fullmatch(name) or name in ("install", "add", "which", "type", "command"):
                break
            if not (index and re.fullmatch(r"--(launcher|strategy|backend)", line[index - 1])):
                yield (name, *rest)


def _options(words: Sequence[str]) -> dict[str, str]:
    """torchrun's own options, which end at the script's name."""
    options, rest = {}, list(reversed(words))
    while rest and rest[-1].startswith("-"):
        option, equals, value = rest.pop().partition("=")
        name = option.lstrip("-").replace("_", "-")
        options[name] = value if equals or _FLAGS.fullmatch(name) or not rest else rest.pop()
    return options


def _splitting(options: dict[str, str], pods: int) -> Iterator[str]:
    """The options with which pods would train alone and succeed, or wait for peers that never come."""
    sizes = options.get("nnodes", "").split(":")
    if all(size.isdecimal() for size in sizes) and not float(sizes[0]) <= pods <= float(sizes[-1]):
        yield f"--nnodes={options['nnodes']}"
    if pods > 1:
        if "standalone" in options:
            yield "--standalone"
        if options.get("node-rank", "").isdecimal():
            yield f"--node-rank={options['node-rank']}"
        if _LOOPBACK.fullmatch(options.get("rdzv-endpoint", "")):
            yield f"--rdzv-endpoint={options['rdzv-endpoint']}"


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
        listing = dns.settings(context, all_pods, 10 if spec.manifest else 60) if network.lists_pods else {}
        if spec.manifest:
            for pods in all_pods:
                counts = pods.group.first_index and pods.group.replicas > 1
                wrapper.wrap(pods, "lead", pods.group.program, _COUNT_FROM_ONE if counts else ())
            return [wrapper.config_map(context, all_pods, listing, {})]
        defaults = _defaults(spec, accelerated=_may_have_devices(master))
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
        """Set a manifest's variables as training-operator would."""
        spec, master = context.spec, all_pods[0]
        if not isinstance(spec, PyTorchSpec) or spec.manifest is None:
            return
        fields, count = spec.manifest.spec, spec.workers
        master.spec["hostname"] = f"{context.root_name}-0"
        address, port = (
            f"{master.spec['hostname']}.{context.domain}",
            str(master.port(_PORT_NAME, _DEFAULT_PORT)),
        )
        per_pod = str(spec.slots_per_worker or fields.get("nprocPerNode", "auto"))
        common = {"PYTHONUNBUFFERED": "1", "PET_NNODES": str(count), "PET_NPROC_PER_NODE": per_pod}
        common |= {"WORLD_SIZE": str(count * (int(per_pod) if per_pod.isdecimal() else 1))}
        for prefix in ("", "PET_"):
            common |= {f"{prefix}MASTER_ADDR": address, f"{prefix}MASTER_PORT": port}
        common |= _elastic_variables(fields.get("elasticPolicy"), address, port)
        for pods in all_pods:
            index = str(pods.group.first_index) if pods.group.replicas == 1 else _INDEX
            pods.set_env({**common, "RANK": index, "PET_NODE_RANK": index})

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


def _elastic_variables(policy: Manifest | None, address: str, port: str) -> dict[str, str]:
    """Natively the job keeps its size, and a lost pod restarts it whole."""
    if policy is None:
        return {}
    settings = ",".join(f"{each['key']}={each['value']}" for each in policy.get("rdzvConf", ()))
    variables = {
        "PET_RDZV_BACKEND": policy.get("rdzvBackend", "c10d"),
        "PET_RDZV_ENDPOINT": f"{policy.get('rdzvHost', address)}:{policy.get('rdzvPort', port)}",
        "PET_RDZV_ID": policy.get("rdzvId"),
        "PET_RDZV_CONF": settings or None,
        "PET_MAX_RESTARTS": policy.get("maxRestarts"),
        "PET_NPROC_PER_NODE": policy.get("nProcPerNode"),
        "PET_STANDALONE": "" if policy.get("standalone") else None,
    }
    return {name: str(value) for name, value in variables.items() if value is not None}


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


def _may_have_devices(pods: Pods) -> bool:
    resources = pods.main.get("resources", {})
    return bool(
        any("/" in name for name in resources.get("limits", ()))
        or resources.get("claims")
        or pods.spec.get("runtimeClassName")
        or pods.main.get("securityContext", {}).get("privileged")
        or any(variable.get("name", "").endswith("_VISIBLE_DEVICES") for variable in pods.main.get("env", ()))
    )
