"""The task of a decorated function, which owes its caller a value."""

import inspect
import json
from dataclasses import replace
from functools import partial
from typing import Any

from airflow_mpi_provider import exceptions
from airflow_mpi_provider._airflow.compat.names import airflow_errors
from airflow_mpi_provider._airflow.tasks.identity import Identity
from airflow_mpi_provider._airflow.tasks.operator_run import OperatorRun
from airflow_mpi_provider.agent.output.reports import MAX_LINE_BYTES
from airflow_mpi_provider.decorators.on_rank import PACKED, PARTS, plain
from airflow_mpi_provider.decorators.return_value import unpack
from airflow_mpi_provider.job.stored.status import Outcome, State, Status
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.logs.return_value import read_return_value
from airflow_mpi_provider.runner.reporter import Reporter


class JobFailedError(exceptions.JobFailedError, airflow_errors.AirflowFailException):
    """The form of the error for which Airflow skips its retries."""


class FunctionTask(OperatorRun):
    _packed: str | None = None
    """A value that came in parts. It is saved with the success, because the clean-up takes the log."""

    def _claim_job(self) -> Identity:
        if not self._parameters.options.wait:
            raise exceptions.InvalidJobError(
                f"@task.{self._kind} returns the function's value, so it cannot have wait=False."
            )
        return super()._claim_job()

    def arguments(self) -> dict[str, Any]:
        operator: Any = self.operator
        positional = inspect.signature(operator.python_callable).bind_partial(*operator.op_args).arguments
        return {name: plain(value, name) for name, value in {**positional, **operator.op_kwargs}.items()}

    def reporter(self, *, get_logs: bool) -> Reporter:
        return replace(super().reporter(get_logs=get_logs), on_success=self._collect)

    async def _collect(self, backend: Backend, outcome: Outcome) -> None:
        if isinstance(count := _entry(outcome, PARTS), int):
            self._packed = await read_return_value(backend, outcome.job, count)

    def _save_success(self, outcome: Outcome) -> None:
        if self._packed and self._identity and isinstance(outcome.result, dict):
            self._identity = self._identity.model_copy(update={"success": None})
            outcome = outcome.model_copy(update={"result": outcome.result | {PACKED: self._packed}})
        super()._save_success(outcome)

    def _conclude(self, outcome: Outcome) -> Outcome:
        if outcome.state is State.SUCCEEDED and (count := _entry(outcome, PARTS)):
            # First, so that no retry trains again, whatever becomes of the value.
            super()._save_success(outcome)
            self._packed = _entry(outcome, PACKED)
            outcome = outcome.model_copy(update={"result": {PARTS: count}})
            if not self._packed and not outcome.job.is_local:
                self.on_cluster(self._conn_id, partial(self._collect, outcome=outcome), retry_outages=True)
        return super()._conclude(outcome)

    def show(self, status: Status) -> None:
        if len(json.dumps(status.result)) > MAX_LINE_BYTES:
            status = status.model_copy(update={"result": "Too large to show here; see the task's XCom."})
        super().show(status)

    def finish(self, outcome: Outcome) -> Outcome:
        """XCom gets the value itself; asset events and the page get it in JSON's types."""
        if outcome.state is not State.SUCCEEDED:
            return super().finish(outcome)
        try:
            value, as_json = unpack({PACKED: self._packed} if self._packed else outcome.result)
        except ValueError as error:
            self.show(outcome)
            raise JobFailedError(
                f"Job {outcome.job.name} succeeded, but rank 0's return value did not arrive: {error}.",
                outcome.summary(),
            ) from None
        super().finish(outcome.model_copy(update={"result": as_json}))
        if value != as_json and self.operator.do_xcom_push:
            self.ti.xcom_push("result", value)
        return outcome.model_copy(update={"result": value})


def _entry(outcome: Outcome, key: str) -> Any:
    return outcome.result.get(key) if isinstance(outcome.result, dict) else None
