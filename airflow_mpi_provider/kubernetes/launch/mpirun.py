"""A launch plan with mpirun: its command line, variables and hostfile, and its way to the workers."""

import re
import shlex
from collections.abc import Sequence

from airflow_mpi_provider.job.launch_plan import HOSTFILE, Mpirun
from airflow_mpi_provider.job.script_settings import rank_settings
from airflow_mpi_provider.job.spec.command_line import (
    argv,
    binds_ranks_itself,
    literal_ranks,
    output_is_only_logged,
    routes_output,
    with_hydra_tags,
)
from airflow_mpi_provider.job.spec.job import MpirunSpec, Ssh
from airflow_mpi_provider.job.spec.quantities import amount
from airflow_mpi_provider.kubernetes.render import dns, wrapper
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.pods import Pods
from airflow_mpi_provider.kubernetes.transports.base import Network, Setup

_MAX_HOSTFILE_BYTES = 900 * 1024
# Intel's mpirun keeps the lead's variables to itself only when told on the command line.
_USUAL_OPTIONS = {"OpenMPI": ("--allow-run-as-root",), "MPICH": (), "Intel": ("-genvnone",)}
_FOLDER_OPTIONS = {"-wdir", "--wdir", "-wd", "--wd", "-gwdir"}
_NO_WORKER_IS_LOCAL = {"OMPI_MCA_if_base_do_not_resolve": "1", "HYDRA_LAUNCHER_AUTOFORK": "0"}
"""On a node's network, mpirun would mistake a worker at its own address for itself, and run its ranks."""
_UNBOUND = {"OMPI_MCA_hwloc_base_binding_policy": "none", "PRTE_MCA_hwloc_default_binding_policy": "none"}
"""Each pod takes the node's cores for its own, so pods on one node would all bind to the first."""
_SIDECAR = {"cpu": "200m", "memory": "512Mi"}
_TAGGED = {"OMPI_MCA_orte_tag_output": "1"}
_THROUGH_RANK_SCRIPT = {"OMPI_MCA_orte_fork_agent": wrapper.RANK_SCRIPT}
_OPENSSH = re.compile(
    r"\b(scp|sftp|sshd|ssh-key\w+|ssh-agent)\b|/bin/ssh\b"
    r"|\bssh( +-\w+( +[^- ]\S*)?){0,9} +-\w{0,5}[LRDWfNt]\b"
    r"|(rsh|ssh)_agent|(?i:launcher.exec|bootstrap.exec)|--host-discovery-script"
)


def workers_dial(spec: MpirunSpec, network: Network) -> bool:
    """Whether the agent carries mpirun's commands. ``auto`` takes it where that cannot change the job."""
    if network.lead_host is None or spec.transport != "auto":
        return spec.transport == "agent"
    groups = spec.groups()
    has_one_image = groups[0].image is not None and len({group.image for group in groups}) == 1
    return has_one_image and not (spec.manifest or spec.ssh or _needs_openssh(spec))


def configure(context: RenderContext, all_pods: Sequence[Pods], mpirun: Mpirun, network: Network) -> Setup:
    """Give the pods their commands and variables."""
    spec = context.spec
    assert isinstance(spec, MpirunSpec)
    lead, *workers = all_pods
    ssh = spec.ssh or Ssh()
    line = mpirun.line
    if mpirun.rank_program:
        line = ("mpirun", *_options(spec), *mpirun.rank_program)
    _set_variables(spec, all_pods, line, network)
    for pods in workers:
        wrapper.wrap(pods, "worker", argv(ssh.command, (), spec.shell))
    wrapper.wrap(lead, "lead", line)

    setup = Setup() if spec.transport == "agent" else network.transport.configure(context, all_pods, ssh)
    files = dict(setup.files)
    is_hydra = spec.implementation != "OpenMPI"
    if network.hostfile is None:
        files["hostfile"] = _hostfile(context, all_pods, hydra=is_hydra)
        _mount_hostfile(context, all_pods)
    if workers and not lead.wrapped and network.transport.uses_sshd:
        _add_lead_sidecar(lead)
    on_node = bool(lead.spec.get("hostNetwork"))
    settings = {
        **setup.settings,
        "lead": f"{context.name}-{lead.group.role}",
        "transport": network.transport.name,
        "on_node": on_node and not is_hydra and _may_choose_interfaces(line or lead.group.line),
        "container": workers[0].main["name"] if workers else "",
        "launch": _launch_line(spec, on_node=on_node) if mpirun.rank_program else "",
        **rank_settings(spec, mpirun),
        "own_folder": _FOLDER_OPTIONS.isdisjoint(spec.mpirun_args),
    }
    if network.lists_pods:
        settings |= dns.settings(context, all_pods)
    return Setup(settings, files, setup.objects)


def _options(spec: MpirunSpec) -> tuple[str, ...]:
    """The options of our own line."""
    # Without a count, mpirun starts a rank for each slot that the hostfile lists at the time.
    needs_count = not (spec.optional_workers or literal_ranks(("mpirun", *spec.mpirun_args)))
    count = ("-np", str(spec.slots)) if needs_count else ()
    usual = [option for option in _USUAL_OPTIONS[spec.implementation] if option not in spec.mpirun_args]
    given = spec.mpirun_args if spec.implementation == "OpenMPI" else with_hydra_tags(spec.mpirun_args)
    return (*count, *usual, *given)


def _launch_line(spec: MpirunSpec, *, on_node: bool) -> str:
    """Our own line as lead.sh runs it, in the shell's syntax."""
    words = ["mpirun"]
    if spec.implementation == "OpenMPI" and not _formats_output(spec):
        words.append("--tag-output")  # Open MPI 5 has no variable for this.
    if spec.implementation != "OpenMPI" and on_node:
        # Hydra's proxies would call back the node's name, which pods need not be able to resolve.
        words.append('-localhost "$AIRFLOW_MPI_POD_ADDRESS"')
    return " ".join((*words, shlex.join((*_options(spec), wrapper.RANK_SCRIPT))))


def _set_variables(spec: MpirunSpec, all_pods: Sequence[Pods], line: Sequence[str], network: Network) -> None:
    lead = all_pods[0]
    hostfile = network.hostfile or HOSTFILE
    ranks = literal_ranks(line) or spec.slots
    for pods in all_pods:
        pods.set_env({"AIRFLOW_MPI_NP": str(ranks), "AIRFLOW_MPI_HOSTFILE": hostfile})
    lead.default_env(_variables(spec.implementation, hostfile, max(pods.group.slots for pods in all_pods)))
    if spec.implementation == "MPICH" and not spec.manifest:
        # Hydra would lay the lead's whole environment over each rank's own. A manifest may count on that.
        lead.default_env({"HYDRA_ENV": "none"})
    if spec.implementation == "OpenMPI":
        lead.default_env(network.transport.lead_variables)
        _set_open_mpi_variables(spec, lead, line)
    if lead.spec.get("hostNetwork"):
        lead.default_env(_NO_WORKER_IS_LOCAL)


def _set_open_mpi_variables(spec: MpirunSpec, lead: Pods, line: Sequence[str]) -> None:
    # A manifest binds its ranks as it would under its controller.
    if not (spec.manifest or binds_ranks_itself(line)):
        lead.default_env(_UNBOUND)
    if output_is_only_logged(line or lead.group.line):
        lead.default_env(_TAGGED)
    # Those tags lose lines unless the ranks' output passes through rank.sh.
    custom_line = () if spec.program else line or lead.group.line
    if output_is_only_logged(custom_line) and not routes_output(custom_line):
        lead.default_env(_THROUGH_RANK_SCRIPT)


def _needs_openssh(spec: MpirunSpec) -> bool:
    """Whether anything that the job brings names a part of OpenSSH for which the agent does not stand in."""
    groups = spec.groups()
    texts = [
        " ".join(spec.launch_line),
        " ".join(spec.mpirun_args),
        spec.setup or "",
        str(groups[0].pod.template),
    ]
    texts += [f"{name}={each.value}" for group in groups for name, each in group.env_vars.items()]
    if spec.launch_line:
        texts += [file.content.decode(errors="replace") for file in spec.files.values()]
    # Pods that start differently might not all find Python.
    starts = [(bool(group.pod.use_entrypoint), group.env_vars.get("PATH")) for group in groups]
    return starts.count(starts[0]) < len(starts) or any(map(_OPENSSH.search, texts))


def _may_choose_interfaces(line: Sequence[str]) -> bool:
    """Whether we can see mpirun's options, and they leave that open."""
    text = " ".join(line)
    return "mpirun" in text and "btl_tcp_if_" not in text


def _formats_output(spec: MpirunSpec) -> bool:
    return any(word.lstrip("-") in ("output", "tag-output", "orte_tag_output") for word in spec.mpirun_args)


def _variables(implementation: str, hostfile: str, slots: int) -> dict[str, str]:
    """How each mpirun is told, without arguments, of the hostfile and our ssh."""
    if implementation == "MPICH":
        return {
            "HYDRA_HOST_FILE": hostfile,
            "HYDRA_LAUNCHER": "ssh",
            "HYDRA_LAUNCHER_EXEC": wrapper.SSH,
        }
    if implementation == "Intel":
        return {
            "I_MPI_HYDRA_HOST_FILE": hostfile,
            "I_MPI_PERHOST": str(slots),
            "I_MPI_HYDRA_BOOTSTRAP": "ssh",
            "I_MPI_HYDRA_BOOTSTRAP_EXEC": wrapper.SSH,
        }
    # Open MPI 4 reads OMPI_MCA_*, and 5 reads PRTE_MCA_*.
    return {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_orte_default_hostfile": hostfile,
        "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
        "OMPI_MCA_orte_set_default_slots": str(slots),
        "OMPI_MCA_plm_rsh_agent": wrapper.SSH,
        "PRTE_MCA_prte_default_hostfile": hostfile,
        "PRTE_MCA_prte_keep_fqdn_hostnames": "true",
        "PRTE_MCA_plm_ssh_agent": wrapper.SSH,
    }


def _hostfile(context: RenderContext, all_pods: Sequence[Pods], *, hydra: bool) -> str:
    lead, *workers = all_pods
    separator = ":" if hydra else " slots="
    hosts = [
        (f"{context.name}-{pods.group.name}-{index}", pods.group.slots)
        for pods in workers
        for index in range(pods.group.replicas)
    ]
    text = "".join(f"{host}.{context.domain}{separator}{slots}\n" for host, slots in hosts)
    # A controller that reaches workers with kubectl lists their bare names, and a manifest may read those.
    manifest = context.spec.manifest
    if len(text) > _MAX_HOSTFILE_BYTES or (manifest and not manifest.uses_sshd):
        # Our ssh configuration completes bare names.
        text = "".join(f"{host}{separator}{slots}\n" for host, slots in hosts)
    if not lead.group.slots:
        return text
    # On the node's network, the pod has the node's host name.
    host_name = f"{context.root_name}-0" if lead.is_renumbered else context.root_name
    myself = host_name if workers and not lead.spec.get("hostNetwork") else "localhost"
    return f"{myself}{separator}{lead.group.slots}\n{text}"


def _mount_hostfile(context: RenderContext, all_pods: Sequence[Pods]) -> None:
    items = [
        {"key": "hostfile", "path": "hostfile", "mode": 0o444},
        {"key": "discover_hosts.sh", "path": "discover_hosts.sh", "mode": 0o555},
    ]
    source = {"name": f"{context.name}-{wrapper.CONFIG_MAP}", "items": items}
    changes = any(pods.is_renumbered for pods in all_pods)
    for pods in all_pods:
        pods.add_volume("mpi-job-config", {"configMap": source})
        pods.mount("mpi-job-config", f"{wrapper.HOME}-hosts" if changes else "/etc/mpi")
        if changes:
            # start.sh copies the files here, and the agent writes the hostfile again for new host names.
            pods.add_volume("airflow-mpi-hosts", {"emptyDir": {}})
            pods.mount("airflow-mpi-hosts", "/etc/mpi")


def _add_lead_sidecar(lead: Pods) -> None:
    """Where we cannot wrap the lead's command, a sidecar waits for the workers and tells them of the end."""
    marker = f"{wrapper.RUN}/workers-are-ready"
    waits = f": >{marker}; PATH=/usr/bin:/bin:$PATH; exec sleep 2147483647"
    command = [wrapper.SHELL, f"{wrapper.HOME}/lead.sh", wrapper.SHELL, "-c", waits]
    # A quota that asks the main container for resources asks this one too.
    resources = {
        side: {
            name: min(size, _SIDECAR[name], key=lambda each: amount(str(each)))
            for name, size in given.items()
        }
        for side, given in lead.cpu_and_memory().items()
    }
    sidecar = lead.helper("workers", command) | {
        "resources": resources,
        "restartPolicy": "Always",
        "startupProbe": {
            "exec": {"command": [wrapper.SHELL, "-c", f"test -e {marker}"]},
            "periodSeconds": 1,
            "timeoutSeconds": 10,
            "failureThreshold": 2**31 - 1,
        },
    }
    lead.spec["initContainers"] = [*lead.spec.get("initContainers", ()), sidecar]
