"""The task of a ``@task.mpi`` function, which owes its caller a value."""

from airflow_mpi_provider.decorators.on_rank import ENVELOPE
from airflow_mpi_provider.exceptions import InvalidJobError, JobFailedError
from airflow_mpi_provider.lifecycle.outcome import Outcome
from airflow_mpi_provider.lifecycle.verdict import State
from airflow_mpi_provider.tasks.operator_run import OperatorRun
from airflow_mpi_provider.tasks.task_run import no_retry_if_invalid


class FunctionTask(OperatorRun):
    def execute(self) -> Outcome:
        with no_retry_if_invalid():
            if not self._parameters[1].wait:
                raise InvalidJobError("@task.mpi returns the function's value, so it cannot have wait=False.")
        return super().execute()

    def finish(self, outcome: Outcome) -> Outcome:
        """XCom, asset events and the page get the value itself, without the envelope that it came in."""
        if outcome.state is not State.SUCCEEDED:
            return super().finish(outcome)
        if not isinstance(outcome.result, dict) or set(outcome.result) != {ENVELOPE}:
            self.show(outcome)
            raise JobFailedError(
                f"Job {outcome.job.name} ended well, but rank 0's return value did not arrive. The function "
                "must return rather than exit, and no rank may print a ::result:: line of its own. "
                "If the value was refused, a warning in the log says why.",
                outcome.summary(),
            )
        return super().finish(outcome.model_copy(update={"result": outcome.result[ENVELOPE]}))
