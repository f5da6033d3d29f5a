"""What the frameworks that mpirun starts have in common: its command line, variables and hostfile."""

import re
import shlex
from collections.abc import Sequence

from airflow_mpi_provider.frameworks.base import Framework, Machine, Network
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
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods
from airflow_mpi_provider.kubernetes.transports.agent import Agent

HOSTFILE = "/etc/mpi/hostfile"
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
_THROUGH_RANK_SCRIPT = {"OMPI_MCA_orte_fork_agent": f"{wrapper.HOME}/rank.sh"}
_OPENSSH = re.compile(
    r"\b(scp|sftp|sshd|ssh-key\w+|ssh-agent)\b|/bin/ssh\b"
    r"|\bssh( +-\w+( +[^- ]\S*)?){0,9} +-\w{0,5}[LRDWfNt]\b"
    r"|(rsh|ssh)_agent|(?i:launcher.exec|bootstrap.exec)|--host-discovery-script"
)


class MpirunFramework(Framework):
    host_roles = ("worker",)
    peer_names = "the hostfile that mpirun gets"

    def uses_agent(self, spec: MpirunSpec, network: Network) -> bool:
        """``auto`` takes the agent where that cannot change what the job does by SSH."""
        if network.lead_host is None or spec.transport != "auto":
            return spec.transport == "agent"
        groups = spec.groups()
        one_image = groups[0].image is not None and len({group.image for group in groups}) == 1
        return one_image and not (spec.manifest or spec.ssh or _needs_openssh(spec))

    def configure(self, context: RenderContext, all_pods: Sequence[Pods], network: Network) -> list[Manifest]:
        spec, (lead, *workers) = context.spec, all_pods
        assert isinstance(spec, MpirunSpec)
        options, hostfile, line = spec.ssh or Ssh(), network.hostfile or HOSTFILE, _command_line(spec)
        ranks, hydra = literal_ranks(line) or spec.slots, spec.implementation != "OpenMPI"
        for pods in all_pods:
            pods.set_env({"AIRFLOW_MPI_NP": str(ranks), "AIRFLOW_MPI_HOSTFILE": hostfile})
        lead.default_env(
            _variables(spec.implementation, hostfile, max(pods.group.slots for pods in all_pods))
        )
        if spec.implementation == "MPICH" and not spec.manifest:
            # Hydra would lay the lead's whole environment over each rank's own. A manifest may count on that.
            lead.default_env({"HYDRA_ENV": "none"})
        if not hydra:
            lead.default_env(network.transport.lead_variables)
            # A manifest binds its ranks as it would under its controller.
            lead.default_env({} if spec.manifest or binds_ranks_itself(line) else _UNBOUND)
            lead.default_env(_TAGGED if output_is_only_logged(line or lead.group.line) else {})
            # Those tags lose lines unless the ranks' output passes through rank.sh.
            own_line = () if spec.program else line or lead.group.line
            if output_is_only_logged(own_line) and not routes_output(own_line):
                lead.default_env(_THROUGH_RANK_SCRIPT)
        if on_node := lead.spec.get("hostNetwork"):
            lead.default_env(_NO_WORKER_IS_LOCAL)
            # Hydra's proxies would call back the node's name, which pods need not be able to resolve.
            lead.set_env(
                {"AIRFLOW_MPI_ADDRESS": {"fieldRef": {"fieldPath": "status.podIP"}}} if hydra else {}
            )

        for pods in workers:
            wrapper.wrap(pods, "worker", argv(options.command, (), spec.shell))
        wrapper.wrap(lead, "lead", line)
        keeps_workers = (
            spec.clean_pod_policy == "None"
            or network.restarts_workers
            or (not lead.wrapped and spec.backoff_limit > 0)
        )
        transport = network.transport
        if self.uses_agent(spec, network):
            fallback = None if spec.transport == "agent" else transport
            transport = Agent(network, fallback, own_line=not spec.program)
        setup = transport.configure(context, all_pods, options)
        files = dict(setup.files)
        if network.hostfile is None:
            files["hostfile"] = _hostfile(context, all_pods, hydra=hydra)
            _mount_hostfile(context, all_pods)
        if workers and not lead.wrapped and network.transport.uses_sshd:
            _add_lead_sidecar(lead)
        settings: wrapper.Settings = {
            "lead": f"{context.name}-{self.lead}[-a-z0-9]*",
            "transport": network.transport.name,
            **setup.settings,
            **(dns.settings(context, all_pods) if network.lists_pods else {}),
            "on_node": bool(on_node) and not hydra and _may_choose_interfaces(line or lead.group.line),
            "container": workers[0].main["name"] if workers else "",
            "calls_back": hydra and not on_node,
            "program": shlex.join(spec.program),
            "program_words": len(spec.program) or "",
            "raw_output": routes_output(spec.mpirun_args),
            # Open MPI 5 has no variable for this.
            "tag_option": "--tag-output" if not hydra and not _formats_output(spec) else "",
            "own_folder": _FOLDER_OPTIONS.isdisjoint(spec.mpirun_args),
            "keep_workers": keeps_workers,
        }
        return [wrapper.config_map(context, all_pods, settings, files), *setup.objects]

    def run_locally(self, spec: MpirunSpec, machine: Machine) -> None:
        machine.mpirun(spec)


def _command_line(spec: MpirunSpec) -> tuple[str, ...]:
    """lead.sh swaps the program for rank.sh, so the manifest can show the line as one would type it."""
    if spec.launch_line or not spec.program:
        return spec.launch_line
    count = () if literal_ranks(("mpirun", *spec.mpirun_args)) else ("-np", str(spec.slots))
    usual = [option for option in _USUAL_OPTIONS[spec.implementation] if option not in spec.mpirun_args]
    options = spec.mpirun_args if spec.implementation == "OpenMPI" else with_hydra_tags(spec.mpirun_args)
    return ("mpirun", *count, *usual, *options, *spec.program)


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
    texts += (
        [file.content.decode(errors="replace") for file in spec.files.values()] if spec.launch_line else []
    )
    # Pods that start differently might not all find Python.
    starts = [(bool(group.pod.use_entrypoint), group.env_vars.get("PATH")) for group in groups]
    return starts.count(starts[0]) < len(starts) or any(map(_OPENSSH.search, texts))


def _may_choose_interfaces(line: Sequence[str]) -> bool:
    """Whether we can see mpirun's options, and they leave that open."""
    return "mpirun" in (text := " ".join(line)) and "btl_tcp_if_" not in text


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
    myself = context.root_name if workers and not lead.spec.get("hostNetwork") else "localhost"
    return f"{myself}{separator}{lead.group.slots}\n{text}"


def _mount_hostfile(context: RenderContext, all_pods: Sequence[Pods]) -> None:
    items = [
        {"key": "hostfile", "path": "hostfile", "mode": 0o444},
        {"key": "discover_hosts.sh", "path": "discover_hosts.sh", "mode": 0o555},
    ]
    source = {"name": f"{context.name}-{wrapper.CONFIG_MAP}", "items": items}
    for pods in all_pods:
        pods.add_volume("mpi-job-config", {"configMap": source})
        pods.mount("mpi-job-config", "/etc/mpi")


def _add_lead_sidecar(lead: Pods) -> None:
    """Where we cannot wrap the lead's command, a sidecar waits for the workers and tells them of the end."""
    marker = f"{wrapper.RUN}/accompanied"
    command = ["sh", f"{wrapper.HOME}/lead.sh", "sh", "-c", f": >{marker}; exec sleep 2147483647"]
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
            "exec": {"command": ["sh", "-c", f"test -e {marker}"]},
            "periodSeconds": 1,
            "timeoutSeconds": 10,
            "failureThreshold": 2**31 - 1,
        },
    }
    lead.spec["initContainers"] = [*lead.spec.get("initContainers", ()), sidecar]
