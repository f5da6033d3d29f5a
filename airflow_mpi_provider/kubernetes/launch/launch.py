"""One attempt's launch plan, carried out on its pod templates."""

from collections.abc import Sequence

from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.launch_plan import LaunchPlan, Site, record_roles
from airflow_mpi_provider.job.script_settings import Settings
from airflow_mpi_provider.job.spec.groups import Entrypoint
from airflow_mpi_provider.job.spec.job import MpirunSpec
from airflow_mpi_provider.job.spec.parsed_manifest import runs_its_arguments
from airflow_mpi_provider.job.stored.tracking import Roles
from airflow_mpi_provider.kubernetes.launch import agent, events_container, mpirun, variables
from airflow_mpi_provider.kubernetes.launch.replacement import replacement
from airflow_mpi_provider.kubernetes.render import devices, dns, wrapper
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods
from airflow_mpi_provider.kubernetes.transports.base import Network, Setup

_PEER_WAIT = 200
"""Seconds for which training-operator's workers wait for the master's name."""


def launch_plan(context: RenderContext, all_pods: Sequence[Pods], *, has_controller: bool) -> LaunchPlan:
    site = Site(
        has_devices=any(map(devices.asks_for_devices, all_pods)),
        grace=wrapper.grace(all_pods),
        torchrun_rank_script=wrapper.TORCHRUN_RANK_SCRIPT,
        has_controller=has_controller,
    )
    return FRAMEWORKS[context.spec.kind].launch_plan(context.spec, site)


def roles(context: RenderContext, plan: LaunchPlan) -> Roles:
    return record_roles(
        plan,
        context.spec.groups(),
        FRAMEWORKS[context.spec.kind].lead,
        context.pod_counts,
        lead_hosts_ranks=bool(context.groups[0].slots),
    )


class Launch:
    """`wrap_commands` comes first. `finish` follows once the pods have their names."""

    def __init__(
        self, context: RenderContext, all_pods: Sequence[Pods], plan: LaunchPlan, network: Network
    ) -> None:
        self._context = context
        self._plan = plan
        self._network = network
        self._is_linked = self._can_link(all_pods)
        self._setup = Setup()
        self.has_events = False
        """The lead's pod has the container for the agent's events."""
        self.replacement = replacement(context, all_pods, plan, network)

    def wrap_commands(self, all_pods: Sequence[Pods]) -> None:
        lead, *workers = all_pods
        lead.is_renumbered = self.replacement.replaces_lead
        for pods in workers:
            pods.is_replaced = self.replacement.replaces_workers
            pods.is_renumbered = self.replacement.renumbers_workers
            pods.has_agent = self._needs_agent
        if self._plan.mpirun:
            self._setup = mpirun.configure(self._context, all_pods, self._plan.mpirun, self._network)
            return
        for pods in all_pods:
            role = self._plan.roles[pods.group.name]
            shift = () if self._plan.needs_agent else variables.index_shift(pods.group, role)
            is_worker = self._is_linked and pods is not all_pods[0]
            wrapper.wrap(pods, "worker" if is_worker else "lead", role.program, shift)

    def _can_link(self, all_pods: Sequence[Pods]) -> bool:
        """Whether all pods will find Python or none will, and the workers can dial the lead."""
        if self._plan.lead_speaks_for_all:
            return True
        are_alike = all(_start_of(pods) == _start_of(all_pods[0]) for pods in all_pods)
        are_wrapped = all(pods.group.entrypoint is not Entrypoint.UNTOUCHED for pods in all_pods)
        # A controller may restart or resize a manifest's pods one by one.
        is_fixed = self._network.lists_pods or self._context.spec.manifest is None
        return are_alike and are_wrapped and is_fixed and self._network.lead_host is not None

    def finish(self, all_pods: Sequence[Pods]) -> list[Manifest]:
        """Give the pods their variables and the agent. Returns the objects that those need."""
        context = self._context
        lead, *workers = all_pods
        arrangement = self._arrangement(all_pods)
        self.has_events = arrangement.is_linked and lead.wrapped
        for pods in workers:
            pods.has_lead = self._plan.lead_speaks_for_all and self.has_events
            pods.only_hosts = self._plan.lead_speaks_for_all
        if not self._plan.lead_speaks_for_all:
            if self._network.lists_pods:
                lead.spec.setdefault("hostname", context.host_name(lead.group, 0))
            variables.set_variables(
                all_pods, self._plan, self._network, agent.lead_host(context, lead, self._network)
            )

        objects = list(self._setup.objects)
        port = 0
        agent.tell_identities(context, all_pods, self._network, dials=arrangement.workers_dial)
        if self.has_events and workers:
            objects.append(agent.key_secret(context, all_pods))
            port = agent.choose_port(context, lead)
        job = agent.settings(context, all_pods, self._plan, self._network, arrangement, port)
        files = {**self._setup.files, "agent.json": job.to_json()}
        config_map = wrapper.config_map(
            context, all_pods, self._script_settings(all_pods, arrangement), files
        )
        return [config_map, *objects]

    def add_events_container(self, lead: Pods) -> None:
        """This comes last, so that what is given to all of a pod's containers passes it by."""
        if self.has_events:
            events_container.add(self._context, lead)

    def _arrangement(self, all_pods: Sequence[Pods]) -> agent.Arrangement:
        spec = self._context.spec
        workers_dial = self._is_linked
        keeps_workers = self._plan.lead_speaks_for_all and spec.clean_pod_policy == "None"
        if isinstance(spec, MpirunSpec):
            workers_dial = mpirun.workers_dial(spec, self._network)
            is_retried_unseen = not all_pods[0].wrapped and spec.backoff_limit > 0
            keeps_workers = keeps_workers or self._network.restarts_workers or is_retried_unseen
        return agent.Arrangement(
            is_linked=self._is_linked,
            workers_dial=workers_dial,
            prints_in_pods=not self._plan.lead_speaks_for_all,
            keeps_workers=keeps_workers,
            replacement=self.replacement,
        )

    @property
    def _needs_agent(self) -> bool:
        spec = self._context.spec
        is_transport = isinstance(spec, MpirunSpec) and spec.transport == "agent"
        return self._plan.needs_agent or is_transport or spec.optional_workers > 0

    def _script_settings(self, all_pods: Sequence[Pods], arrangement: agent.Arrangement) -> Settings:
        settings = {
            **self._setup.settings,
            "events": self.has_events,
            "needs_agent": self._needs_agent,
            "renumbers": self.replacement.renumbers_workers,
            "may_dial": arrangement.workers_dial,
            "keep_workers": arrangement.keeps_workers,
        }
        if not self._plan.lead_speaks_for_all and self._network.lists_pods:
            settings |= self._waits_for_names(all_pods)
        return settings

    def _waits_for_names(self, all_pods: Sequence[Pods]) -> dict[str, str | int]:
        """How pods without Python wait for each other's names."""
        manifest = self._context.spec.manifest
        if manifest and "elasticPolicy" in manifest.spec:
            # torchrun would begin without a pod that is late, as soon as it has minReplicas.
            return dns.peer_settings(self._context, all_pods, timeout=_PEER_WAIT)
        return dns.peer_settings(self._context, all_pods, lead_timeout=_PEER_WAIT)


def _start_of(pods: Pods) -> tuple[object, ...]:
    """All that decides whether our script finds Python in this container."""
    path = [each for each in pods.main.get("env", ()) if each["name"] == "PATH"]
    keeps_entrypoint = bool(pods.group.pod.use_entrypoint) or runs_its_arguments(pods.main)
    return pods.main["image"], path, keeps_entrypoint
