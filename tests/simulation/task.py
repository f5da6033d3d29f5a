"""A stand-in for the Airflow task. It follows `kubernetes.states.nodes` and `kubernetes.states.healing`."""

import math

from airflow_mpi_provider.agent import events
from tests.simulation.cluster import POD_START_SECONDS, Cluster
from tests.simulation.containers import Container, WorkerContainer
from tests.simulation.world import Node, World

_MARK_CONFIRMATION = 10.0
_UNREACHABLE_AFTER = 30.0
"""Seconds past its grace period after which a deleted pod is no longer waited for."""
_SHORTEST_WAIT = 55.0
_WORKER_EXIT_DELAY = 60.0


class Task:
    def __init__(self, world: World, cluster: Cluster) -> None:
        self.state: events.AgentState | None = None
        """The last one that could be read."""
        self.ending = ""
        """Why the task has given this attempt up, or has seen it end."""
        self.lost_node: Node | None = None
        self.next_attempt_at: float | None = None
        """When the ranks of a new attempt would start, whether or not one follows."""
        self._world = world
        self._cluster = cluster
        self._workers_ended_at = math.inf
        self._alarms: set[float] = set()
        cluster.watchers.append(self._look)

    def _look(self) -> None:
        lead = self._cluster.lead
        if not self.ending:
            if lead.states and lead.node.is_connected:
                self.state = lead.states[-1]
            self._look_for_end()
        if not self.ending:
            self._replace_workers()
        elif self.next_attempt_at is None and all(map(self._is_out_of_the_way, self._cluster.containers)):
            self.next_attempt_at = self._world.now + POD_START_SECONDS
            self._world.note(
                "Airflow", f"could start the ranks of a new attempt at {self.next_attempt_at:.2f}"
            )

    def _look_for_end(self) -> None:
        lead = self._cluster.lead
        is_stuck = self.state is not None and lead.pod in self.state.stuck
        if self._cluster.is_seen_ended(lead) or is_stuck:
            self._end("the lead has ended")
        elif self._is_lead_reported_lost():
            self.lost_node = lead.node
            self._end("the workers have lost the lead")
        elif lead.node.marked_at is not None and self._has_come(lead.node.marked_at + _MARK_CONFIRMATION):
            self.lost_node = lead.node
            self._end("the lead's node is marked")
        elif self._is_stuck_terminating(lead):
            self._end("the lead was deleted")
        elif self._has_worker_ended_for_good():
            self._end("a worker and the lead could not reach each other")

    def _has_worker_ended_for_good(self) -> bool:
        if self._cluster.is_workers_job_complete:
            self._workers_ended_at = min(self._workers_ended_at, self._world.now)
        return self._cluster.is_workers_job_complete and self._has_come(
            self._workers_ended_at + _WORKER_EXIT_DELAY
        )

    def _is_lead_reported_lost(self) -> bool:
        cluster = self._cluster
        lead = cluster.lead
        current = [worker for worker in cluster.workers if cluster.newest(worker.position) is worker]
        if not cluster.is_workers_job_complete:
            current = [worker for worker in current if worker.exit_code != events.SUCCESSOR_EXIT]
        reachable = [each for each in current if each.node is not lead.node and each.node.marked_at is None]
        ended = filter(cluster.is_seen_ended, reachable)
        reporting = [worker for worker in ended if worker.termination_message == events.LEAD_LOST]
        return bool(reporting) and (reporting == reachable or lead.node.marked_at is not None)

    def _end(self, ending: str) -> None:
        self._world.note("Airflow", f"ends the attempt, since {ending}")
        self.ending = ending
        self._cluster.makes_successors = False
        for container in self._cluster.containers:
            self._cluster.delete(container)

    def _replace_workers(self) -> None:
        if not self._cluster.makes_successors:
            return
        for worker in list(self._cluster.workers):
            if self._needs_successor(worker):
                self._cluster.delete(worker)
                self._cluster.make_successor(worker)

    def _needs_successor(self, worker: WorkerContainer) -> bool:
        if self.state is None or self.state.phase == events.ENDED:
            return False
        if worker.pod in self.state.replace:
            return True
        if self.state.phase == events.RUNNING or self._cluster.is_seen_ended(worker):
            return False
        return worker.node.marked_at is not None or self._is_stuck_terminating(worker)

    def _is_out_of_the_way(self, container: Container) -> bool:
        is_on_dead_node = container.node is self.lost_node or container.node.marked_at is not None
        return (
            is_on_dead_node or self._cluster.is_seen_ended(container) or self._is_stuck_terminating(container)
        )

    def _is_stuck_terminating(self, container: Container) -> bool:
        if container.deleted_at is None:
            return False
        seconds = max(self._world.job.grace + _UNREACHABLE_AFTER, _SHORTEST_WAIT)
        return self._has_come(container.deleted_at + seconds)

    def _has_come(self, moment: float) -> bool:
        """If it has not, the task looks again then."""
        if self._world.now >= moment:
            return True
        if moment not in self._alarms:
            self._alarms.add(moment)
            self._world.loop.after(moment - self._world.now + 0.001, self._cluster.changed)
        return False
