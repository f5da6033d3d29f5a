"""`host.Volume` for a volume that all pods share, and on which each step of the training is a checkpoint."""

import asyncio

from airflow_mpi_provider.agent import messages
from airflow_mpi_provider.agent.checkpoints.answers import Contents, Outcome
from tests.simulation.training import Training
from tests.simulation.world import Node

_TASK_SECONDS = 0.2


class FakeVolume:
    def __init__(self, training: Training, node: Node) -> None:
        self._training = training
        self._node = node
        self._cancellations = 0

    async def do(self, task: str, argument: str) -> Outcome:
        training = self._training
        cancellations = self._cancellations
        await asyncio.sleep(_TASK_SECONDS)
        while not self._node.is_connected:
            await asyncio.sleep(_TASK_SECONDS)
        if task == messages.WRITE_MARK:
            training.marks.add(argument)
        if task == messages.FIND_MARK:
            return Outcome(lacks_mark=argument not in training.marks)
        if task == messages.SET_ASIDE and cancellations == self._cancellations:
            training.set_aside_at.append(training.world.now)
        steps = training.saved_steps
        return Outcome(contents_fields=Contents(files=steps, newest=steps, digest=steps))

    def cancel(self) -> None:
        self._cancellations += 1
