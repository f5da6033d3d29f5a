"""One attempt of a job under one schedule."""

from airflow_mpi_provider.agent import events
from tests.simulation.cluster import Cluster
from tests.simulation.faults import Faults
from tests.simulation.schedules import Schedule
from tests.simulation.task import Task
from tests.simulation.world import World

TIME_LIMIT = 1200.0


class Simulation:
    """It runs when it is made, and is then the record of what has happened."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.world = World(schedule)
        self.cluster = Cluster(self.world)
        self.task = Task(self.world, self.cluster)
        self.hits = Faults(self.world, self.cluster, self.task).hits
        self.world.loop.after(0, self.cluster.start)
        self.world.loop.simulate(
            self.is_over, TIME_LIMIT + max((fault.at for fault in schedule.faults), default=0)
        )

    def is_over(self) -> bool:
        if self.task.next_attempt_at is None:
            return False
        return not any(each.has_started and each.exit_code is None for each in self.cluster.containers)

    @property
    def state(self) -> events.AgentState:
        """The lead's last one."""
        return self.cluster.states[-1]

    @property
    def outcome(self) -> str:
        has_succeeded = self.cluster.lead.exit_code == 0
        if self.task.stop and not (has_succeeded or self.task.has_standing_failure):
            return self.task.stop.value
        if self.task.lost_node:
            return "lead lost"
        if self.state.verdict is None:
            return "lead killed"
        cause = self.state.verdict.cause
        return f"{cause} after a restart" if self.state.restarts else cause

    def report(self) -> str:
        return "\n".join((repr(self.schedule), *self.world.timeline))
