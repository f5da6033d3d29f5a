"""A stand-in for the Airflow task. It follows `kubernetes.states.nodes` and `kubernetes.states.healing`."""

import enum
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
_ROOM_CONFIRMATION = 3.0
_START_LIMIT = 300.0
DELETION_SPREAD = 0.3
"""The pods of Jobs that are ended together get their signals within this time."""


class Stop(enum.Enum):
    """Why the task has ended an attempt that had not ended by itself."""

    PAUSE = "paused"
    MOVE = "moved"
    START_LIMIT = "without nodes"


class Task:
    def __init__(self, world: World, cluster: Cluster) -> None:
        self.state: events.AgentState | None = None
        """The last one that could be read."""
        self.ending = ""
        """Why the task has given this attempt up, or has seen it end."""
        self.lost_node: Node | None = None
        self.next_attempt_at: float | None = None
        """When the ranks of a new attempt would start, whether or not one follows."""
        self.stop: Stop | None = None
        self.stopped_at = math.inf
        self.waits_until = math.inf
        """When it stops waiting for nodes. It is infinite while enough pods have them, or the ranks run."""
        self.made_room_at: list[float] = []
        """When it has deleted a worker for the sake of a lead that had no node."""
        self._resumed_at = 0.0
        self._lead_waits_since = math.inf
        self._world = world
        self._cluster = cluster
        self._workers_ended_at = math.inf
        self._alarms: set[float] = set()
        cluster.watchers.append(self._look)

    @property
    def has_standing_failure(self) -> bool:
        """Whether the lead had published a failure for good when the task ended the attempt."""
        return self.state is not None and self.state.failed_at is not None

    def pause(self, seconds: float) -> None:
        """:param seconds: after how long the job is resumed."""
        self._read_state()
        self._resumed_at = self._world.now + seconds
        self._stop(Stop.PAUSE)

    def _read_state(self) -> None:
        lead = self._cluster.lead
        if lead.states and lead.node.is_connected:
            self.state = lead.states[-1]

    def _look(self) -> None:
        if not self.ending:
            self._read_state()
            self._look_for_end()
        if not self.ending:
            self._wait_for_nodes()
        if not self.ending:
            self._replace_workers()
            self._make_room_for_lead()
        elif self.next_attempt_at is None and self._may_start_next_attempt():
            self.next_attempt_at = self._world.now + POD_START_SECONDS
            self._world.note(
                "Airflow", f"could start the ranks of a new attempt at {self.next_attempt_at:.2f}"
            )

    def _may_start_next_attempt(self) -> bool:
        return all(map(self._is_out_of_the_way, self._cluster.containers)) and self._has_come(
            self._resumed_at
        )

    def _staying(self) -> list[Container]:
        """The pods that have nodes, and that nobody is taking away. The newest comes last."""
        left = self.state.left if self.state else ()

        def stays(container: Container) -> bool:
            is_lost = container.node.marked_at is not None or container.pod in left
            return container.deleted_at is None and not (is_lost or self._cluster.is_seen_ended(container))

        return list(filter(stays, self._cluster.scheduler.placed))

    def _wait_for_nodes(self) -> None:
        schedule = self._world.schedule
        if schedule.room is None:
            return
        staying = self._staying()
        has_enough = self._cluster.lead in staying and len(staying) >= schedule.needed_pods
        is_waiting = self.state is None or self.state.phase in (events.WAITING, events.RESTARTING)
        if has_enough or not is_waiting:
            self.waits_until = math.inf
            return
        self.waits_until = min(self.waits_until, self._world.now + (schedule.capacity_limit or _START_LIMIT))
        if self._has_come(self.waits_until):
            self._stop(Stop.MOVE if schedule.capacity_limit else Stop.START_LIMIT)

    def _make_room_for_lead(self) -> None:
        """Follow `kubernetes.states.healing.room_for_lead`."""
        schedule = self._world.schedule
        scheduler = self._cluster.scheduler
        if self._cluster.lead.is_placed or not schedule.optional_workers:
            self._lead_waits_since = math.inf
            return
        self._lead_waits_since = min(self._lead_waits_since, self._world.now)
        if scheduler.places_only_lead or not self._has_come(self._lead_waits_since + _ROOM_CONFIRMATION):
            return
        workers = self._staying()
        if len(workers) >= schedule.needed_pods:
            self._world.note("Airflow", f"deletes {workers[-1].pod} to make room for the lead")
            self.made_room_at.append(self._world.now)
            scheduler.places_only_lead = True
            self._cluster.delete(workers[-1])

    def _stop(self, stop: Stop) -> None:
        """End all Jobs at once. Their pods get their signals in no particular order."""
        self._world.note("Airflow", f"ends the attempt, since the job is {stop.value}")
        self.ending = f"the job is {stop.value}"
        self.stop = stop
        self.stopped_at = self._world.now
        self._cluster.makes_successors = False
        for container in self._cluster.containers:
            self._world.loop.after(
                self._world.chance.uniform(0, DELETION_SPREAD), self._cluster.delete, container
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
        current = [worker for worker in current if worker.is_placed]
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
        if worker.node.marked_at is not None and not worker.has_started and self._world.job.optional_workers:
            return True
        if self._cluster.is_seen_ended(worker):
            return False
        if self.state.phase == events.RUNNING and not self._has_left_a_vacancy(worker):
            return False
        return worker.node.marked_at is not None or self._is_stuck_terminating(worker)

    def _has_left_a_vacancy(self, worker: WorkerContainer) -> bool:
        return self.state is not None and self.state.vacant_in_run > 0 and worker.pod in self.state.left

    def _is_out_of_the_way(self, container: Container) -> bool:
        if self._cluster.is_seen_ended(container) or self._is_stuck_terminating(container):
            return True
        is_on_dead_node = container.node is self.lost_node or container.node.marked_at is not None
        return is_on_dead_node and self.stop is None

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
