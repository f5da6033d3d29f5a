"""What the agent needs in a job's pods: who each pod is, the job's key, and its settings."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass

from airflow_mpi_provider.agent.job import Job, Role
from airflow_mpi_provider.job.agent_files import new_key
from airflow_mpi_provider.job.launch_plan import LaunchPlan, agent_job, agent_role
from airflow_mpi_provider.job.spec.command_line import routes_output
from airflow_mpi_provider.job.spec.job import MpirunSpec
from airflow_mpi_provider.kubernetes.launch.replacement import Replacement
from airflow_mpi_provider.kubernetes.render import checkpoints, code, dns, storage, wrapper
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods
from airflow_mpi_provider.kubernetes.transports.base import Network
from airflow_mpi_provider.kubernetes.transports.ssh import host_port, reserve_port

_KEYS = f"{wrapper.HOME}-agent"
_KEY = "key.pem"
_PORT = 2223


@dataclass(frozen=True)
class Arrangement:
    """How the agents of one job work together."""

    is_linked: bool
    """The lead's agent directs the others. Otherwise each pod's agent runs only that pod's program."""
    workers_dial: bool
    """Workers with Python dial the lead by its name, without waiting for a call by SSH or kubectl."""
    prints_in_pods: bool
    keeps_workers: bool
    replacement: Replacement


def tell_identities(
    context: RenderContext, all_pods: Sequence[Pods], network: Network, *, dials: bool
) -> None:
    for pods in all_pods:
        pods.set_env(
            {
                "AIRFLOW_MPI_POD": _field("metadata.name"),
                "AIRFLOW_MPI_POD_ADDRESS": _field("status.podIP"),
                "AIRFLOW_MPI_NODE": _field("spec.nodeName"),
                "AIRFLOW_MPI_GROUP": _role_name(context, pods),
            }
        )
    for pods in all_pods:
        if not (pods.is_renumbered or (dials and pods is not all_pods[0])):
            continue
        index: str | Manifest = _field(f"metadata.labels['{network.index_label}']")
        if pods.group.separate_jobs:
            index = str(pods.group.first_index)
        pods.set_env({"AIRFLOW_MPI_INDEX": index})


def key_secret(context: RenderContext, all_pods: Sequence[Pods]) -> Manifest:
    """Mount the job's key in these pods, and return the Secret that holds it."""
    for pods in all_pods:
        source = {"secretName": f"{context.name}-agent", "defaultMode": 0o444}
        pods.add_volume("airflow-mpi-agent", {"secret": source})
        pods.mount("airflow-mpi-agent", _KEYS, readOnly=True)
    data = {_KEY: base64.b64encode(new_key()).decode()}
    return context.child("v1", "Secret", "agent", immutable=True, data=data)


def choose_port(context: RenderContext, lead: Pods) -> int:
    """The port on which the lead listens for its workers. The program may have a use for the usual one."""
    port = _PORT
    if lead.spec.get("hostNetwork"):
        port = host_port(context, 1)
        reserve_port([lead], port)
        return port
    written = json.dumps([lead.main.get(key) for key in ("command", "args", "env", "ports")])
    while str(port) in written:
        port += 1
    return port


def lead_host(context: RenderContext, lead: Pods, network: Network) -> str:
    """The first pod's name in DNS. Empty if it has none."""
    if lead.has_service:
        return context.host_name(lead.group, 0)
    if lead.is_renumbered:
        return f"{context.root_name}.{context.namespace}.svc"
    host_name = lead.spec.get("hostname", context.root_name)
    return (network.lead_host or "").format(name=context.name, lead=host_name, domain=context.domain)


def settings(
    context: RenderContext,
    all_pods: Sequence[Pods],
    plan: LaunchPlan,
    network: Network,
    arrangement: Arrangement,
    port: int,
) -> Job:
    spec = context.spec
    lead = all_pods[0]
    roles = [_role(context, pods, plan) for pods in all_pods]
    job = agent_job(spec, plan, context.name, roles, context.attempt)._replace(
        lead_host=lead_host(context, lead, network),
        port=port,
        key_file=f"{_KEYS}/{_KEY}",
        domain=context.domain,
        own_names=["{host}" if lead.has_service or not network.lists_pods else f"{{host}}.{context.domain}"],
        grace=wrapper.grace(all_pods),
        start_timeout=wrapper.start_timeout(context),
        run_limit=context.run_seconds,
        replaces_workers=arrangement.replacement.replaces_workers,
        renumbers_workers=arrangement.replacement.renumbers_workers,
        replaces_lead=arrangement.replacement.replaces_lead,
        # Kueue admits no successor for a pod that a dead node has not reported as ended.
        leaves_nodes=context.attempt.supervised and not context.queue,
        optional_workers=spec.optional_workers,
        keeps_workers=arrangement.keeps_workers,
        keeps_programs=spec.clean_pod_policy == "None",
        prints_in_pods=arrangement.prints_in_pods,
        training_folder=checkpoints.TRAINING_FOLDER if spec.checkpoints else "",
        secret_mounts=sorted({path for pods in all_pods for path in pods.secret_mounts()}),
    )
    if isinstance(spec, MpirunSpec):
        needs_mpirun = plan.custom_launcher or routes_output(spec.mpirun_args)
        job = job._replace(
            own_names=[f"{{host}}.{context.domain}"],
            transport=network.transport.name,
            expects_dials=arrangement.workers_dial,
            by_kubectl=not network.transport.uses_sshd,
            backoff_limit=spec.backoff_limit,
            launched_ranks=None if needs_mpirun else spec.processes,
        )
    return job if arrangement.is_linked else _alone(context, job, network)


def _alone(context: RenderContext, job: Job, network: Network) -> Job:
    """No pod sees the whole job, so there is no proof, and Airflow sees to restarts and stalls."""
    roles = [role._replace(defaults={}) for role in job.roles]
    job = job._replace(
        alone=True,
        roles=roles,
        stall_limit=None,
        idle_limit=None,
        budget=job.budget.used_up(),
        needs_proof=False,
    )
    if not network.lists_pods or context.pod_counts.total() == 1:
        return job._replace(lead_host="")
    return job._replace(shortest_run=dns.SHORTEST_RUN if context.spec.manifest else 0)


def _role(context: RenderContext, pods: Pods, plan: LaunchPlan) -> Role:
    group = pods.group
    role = agent_role(context.spec, group, plan)
    if not plan.needs_agent:
        # The pod's spec has the others.
        role = role._replace(variables={}, defaults=plan.roles[group.name].with_agent)
    mounted = {mount.get("name") for mount in pods.main.get("volumeMounts", ())}
    is_shared = any(
        mount.get("name") == storage.SHARED_MEMORY_VOLUME
        for container in pods.all_containers
        if container is not pods.main and container["name"] != code.CONTAINER
        for mount in container.get("volumeMounts", ())
    )
    return role._replace(
        name=_role_name(context, pods),
        first_number=group.first_index if group.separate_jobs else 0,
        owns_shared_memory=storage.SHARED_MEMORY_VOLUME in mounted and not is_shared,
    )


def _role_name(context: RenderContext, pods: Pods) -> str:
    """What stands between the job's name and the number in the pods' host names."""
    return context.replica_type(pods.group) if pods.group.separate_jobs else pods.group.name


def _field(path: str) -> Manifest:
    return {"fieldRef": {"fieldPath": path}}
