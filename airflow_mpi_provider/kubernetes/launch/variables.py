"""A launch plan's variables in the pods' specs, for a job that can run without the agent."""

from collections.abc import Mapping, Sequence

from airflow_mpi_provider.job.launch_plan import LaunchPlan, RolePlan
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.kubernetes.render import wrapper
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import COMPLETION_INDEX, Pods, env_entries
from airflow_mpi_provider.kubernetes.transports.base import Network

_INDEX = "{index}"


def index_shift(group: Group, role: RolePlan) -> tuple[str, ...]:
    """The words before a command that correct its ``{index}``, since a Job counts from 0."""
    names = [
        name for name, template in (*role.variables.items(), *role.defaults.items()) if template == _INDEX
    ]
    if not names or not group.first_index or group.replicas == 1 or group.separate_jobs:
        return ()
    exports = "".join(f'export {name}="$$(({name} + {group.first_index}))"; ' for name in names)
    return (wrapper.SHELL, "-c", f'{exports}exec "$@"', "sh")


def set_variables(all_pods: Sequence[Pods], plan: LaunchPlan, network: Network, lead_host: str) -> None:
    lead_port = all_pods[0].port(*plan.lead_port) if plan.lead_port else ""
    for pods in all_pods:
        role = plan.roles[pods.group.name]
        values = {"lead_host": lead_host, "lead_port": lead_port, "index": pods.group.first_index}
        pods.default_env(_filled(role.defaults, values, pods.group, network))
        pods.append_env(env_entries(_filled(role.variables, values, pods.group, network)), sidecars=True)
        if plan.lead_port and not network.supplied_variables:
            pods.declare_port(*plan.lead_port)


def _filled(
    templates: Mapping[str, str], values: Mapping[str, object], group: Group, network: Network
) -> dict[str, str | Manifest]:
    """Where several pods share a template, ``{index}`` works only as a variable's whole value."""
    return {
        name: COMPLETION_INDEX if template == _INDEX and group.replicas > 1 else template.format_map(values)
        for name, template in templates.items()
        if not name.startswith(network.supplied_variables)
    }
