"""Jobs whose ranks mpirun starts: the lead's command line, the hostfile, and the way to the workers."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from airflow_mpi_provider.render import ssh, wrapper
from airflow_mpi_provider.render.frame import Frame
from airflow_mpi_provider.render.mpi_variables import NO_WORKER_IS_LOCAL, mpi_variables
from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.render.pods import Pods, merged
from airflow_mpi_provider.spec.command_line import argv, literal_ranks, with_hydra_tags
from airflow_mpi_provider.spec.jobs import LaunchedSpec, MPISpec, Ssh

HOSTFILE = "/etc/mpi/hostfile"
_UNPRIVILEGED_PORT = 2222
_HOST_PORTS = range(20_000, 30_000)
"""Below the ranges of node ports and of outgoing connections."""
_MAX_HOSTFILE_BYTES = 900 * 1024
# Intel's mpirun keeps the lead's variables to itself only when told on the command line.
_USUAL_OPTIONS = {"OpenMPI": ("--allow-run-as-root",), "MPICH": (), "Intel": ("-genvnone",)}
_PORT_OPTION = re.compile(r"(?:sshd|plm_rsh_args)\b[^;&|\n]{0,500}?(?<![\w-])(?:-p ?|Port[= ])(\d{1,5})\b")
_FOLDER_OPTIONS = {"-wdir", "--wdir", "-wd", "--wd", "-gwdir"}


@dataclass(frozen=True)
class Exec:
    """A controller that has the lead reach its workers with ``kubectl exec`` instead of SSH."""

    kubectl: str
    hostfile: str = HOSTFILE
    restarts_workers: bool = False


def wire(
    frame: Frame, all_pods: Sequence[Pods], through: Exec | None = None, *, own_hostfile: bool
) -> list[Manifest]:
    """Give the lead and its workers their commands and variables. Returns the objects that those need."""
    spec, (lead, *workers) = frame.spec, all_pods
    assert isinstance(spec, LaunchedSpec)
    implementation = spec.mpi_implementation if isinstance(spec, MPISpec) else "OpenMPI"
    options, hostfile = spec.ssh or Ssh(), through.hostfile if through else HOSTFILE
    line = spec.launch_line or _mpirun(spec, implementation)
    variables = {"AIRFLOW_MPI_NP": str(literal_ranks(line) or spec.slots), "AIRFLOW_MPI_HOSTFILE": hostfile}
    for pods in all_pods:
        pods.set_env(variables)
    slots = max(pods.group.slots for pods in all_pods)
    lead.default_env(mpi_variables(implementation, hostfile, slots, by_ssh=through is None))
    hydra = implementation != "OpenMPI"
    if on_node := lead.spec.get("hostNetwork"):
        lead.default_env(NO_WORKER_IS_LOCAL)
        # Hydra's proxies would call back the node's name, which pods need not be able to resolve.
        lead.set_env({"AIRFLOW_MPI_ADDRESS": {"fieldRef": {"fieldPath": "status.podIP"}}} if hydra else {})

    sshd = argv(options.command, (), spec.shell)
    for pods in workers:
        wrapper.wrap(pods, "worker", sshd)
    wrapped = wrapper.wrap(lead, "lead", line)
    own_sshd = any("args" in pods.main for pods in workers)
    port = options.port or (_spelled_port(all_pods) if own_sshd else _default_port(frame, workers))
    settings: wrapper.Settings = {
        "lead": f"{frame.name}-{frame.kind.lead}[-a-z0-9]*",
        "port": port or "",
        "kubectl": through.kubectl if through else "",
        "container": workers[0].main["name"] if workers else "",
        "calls_back": hydra and not on_node,
        "program": shlex.join(spec.program),
        "program_words": len(spec.program),
        # Open MPI 5 has no variable for this.
        "tag_option": "--tag-output" if not hydra and not _shapes_output(spec) else "",
        "own_folder": _FOLDER_OPTIONS.isdisjoint(spec.mpirun_args),
        "keep_workers": spec.clean_pod_policy == "None"
        or bool(through and through.restarts_workers)
        or (not wrapped and spec.backoff_limit > 0),
    }
    data, secrets = {}, []
    if through is None:
        data["ssh_config"] = ssh.client_config(frame, port, own_sshd=own_sshd)
        secrets = _share_keys(frame, all_pods, options, own_sshd=own_sshd)
        _reserve(workers, port)
    if own_hostfile:
        data["hostfile"] = _hostfile(frame, all_pods, implementation)
        _mount_hostfile(frame, all_pods)
    if workers and not wrapped and through is None:
        _accompany(lead)
    return [wrapper.config_map(frame, all_pods, settings, data), *secrets]


def _mpirun(spec: LaunchedSpec, implementation: str) -> tuple[str, ...]:
    """lead.sh swaps the program for rank.sh, so the manifest can show the line as one would type it."""
    if not spec.program:
        return ()
    count = () if literal_ranks(("mpirun", *spec.mpirun_args)) else ("-np", str(spec.slots))
    usual = [option for option in _USUAL_OPTIONS[implementation] if option not in spec.mpirun_args]
    options = spec.mpirun_args if implementation == "OpenMPI" else with_hydra_tags(spec.mpirun_args)
    return ("mpirun", *count, *usual, *options, *spec.program)


def _shapes_output(spec: LaunchedSpec) -> bool:
    return any(word.lstrip("-") in ("output", "tag-output", "orte_tag_output") for word in spec.mpirun_args)


def _spelled_port(all_pods: Sequence[Pods]) -> int | None:
    """The port that the user's own sshd is given on its command line, or that mpirun is told to call."""
    for pods in reversed(all_pods):
        if match := _PORT_OPTION.search(" ".join(pods.main.get("args", ()))):
            return int(match[1])
    return None


def _default_port(frame: Frame, workers: Sequence[Pods]) -> int:
    if any(pods.spec.get("hostNetwork") for pods in workers):
        # Jobs that share a node's network need different ports.
        return _HOST_PORTS[int(frame.attempt.job_id[:8], 16) % len(_HOST_PORTS)]
    return _UNPRIVILEGED_PORT


def _reserve(workers: Sequence[Pods], port: int | None) -> None:
    """Keep the scheduler from putting two servers for one port on a node."""
    for pods in workers:
        if port and pods.spec.get("hostNetwork"):
            reserved = {"containerPort": port, "hostPort": port}
            pods.main["ports"] = merged(pods.main.get("ports"), [reserved], "containerPort")


def _share_keys(frame: Frame, all_pods: Sequence[Pods], options: Ssh, *, own_sshd: bool) -> list[Manifest]:
    # mpi-operator makes a Secret called NAME-ssh, and the user's own sshd trusts that one.
    suffix = "ssh" if frame.native or own_sshd else "keys"
    home = (options.home or ssh.DEFAULT_HOME) if frame.native else None
    for pods in all_pods:
        ssh.mount_keys(pods, f"{frame.name}-{suffix}", home)
    return [ssh.secret(frame, suffix)] if frame.native or not own_sshd else []


def _hostfile(frame: Frame, all_pods: Sequence[Pods], implementation: str) -> str:
    lead, *workers = all_pods
    separator = " slots=" if implementation == "OpenMPI" else ":"
    hosts = [
        (f"{frame.name}-{pods.group.name}-{index}", pods.group.slots)
        for pods in workers
        for index in range(pods.group.replicas)
    ]
    text = "".join(f"{host}.{frame.domain}{separator}{slots}\n" for host, slots in hosts)
    if len(text) > _MAX_HOSTFILE_BYTES:
        # Our ssh configuration completes bare names.
        text = "".join(f"{host}{separator}{slots}\n" for host, slots in hosts)
    if not lead.group.slots:
        return text
    # On the node's network, the pod has the node's host name.
    myself = frame.root_name if workers and not lead.spec.get("hostNetwork") else "localhost"
    return f"{myself}{separator}{lead.group.slots}\n{text}"


def _mount_hostfile(frame: Frame, all_pods: Sequence[Pods]) -> None:
    items = [
        {"key": "hostfile", "path": "hostfile", "mode": 0o444},
        {"key": "discover_hosts.sh", "path": "discover_hosts.sh", "mode": 0o555},
    ]
    for pods in all_pods:
        pods.add_volume(
            "mpi-job-config", {"configMap": {"name": f"{frame.name}-{wrapper.CONFIG_MAP}", "items": items}}
        )
        pods.mount("mpi-job-config", "/etc/mpi")


def _accompany(lead: Pods) -> None:
    """Where we cannot wrap the lead's command, a sidecar waits for the workers and tells them of the end."""
    marker = f"{wrapper.RUN}/accompanied"
    command = ["sh", f"{wrapper.HOME}/lead.sh", "sh", "-c", f": >{marker}; exec sleep 2147483647"]
    sidecar = lead.helper("workers", command) | {
        "restartPolicy": "Always",
        "startupProbe": {
            "exec": {"command": ["sh", "-c", f"test -e {marker}"]},
            "periodSeconds": 1,
            "timeoutSeconds": 10,
            "failureThreshold": 2**31 - 1,
        },
    }
    lead.spec["initContainers"] = [*lead.spec.get("initContainers", ()), sidecar]
