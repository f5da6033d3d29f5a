"""What a trigger tells its task. Events are stored, so later releases must keep reading them."""

import contextlib
from typing import Any

from pydantic import ValidationError

from airflow_mpi_provider import exceptions
from airflow_mpi_provider.job.stored.status import Outcome

VERSION = 1


def outcome_event(outcome: Outcome) -> dict[str, Any]:
    # The outcome is sent as text, so that Airflow's serializer does not interpret what the job printed.
    return {"version": VERSION, "outcome": outcome.model_dump_json()}


def error_event(error: exceptions.TrainingJobError) -> dict[str, Any]:
    # The event names the nearest of our public classes, since the task can raise only those.
    name = exceptions.public_name(error)
    return {"version": VERSION, "error": name, "message": str(error)}


def read_event(event: Any) -> Outcome:
    """The outcome that the event proves.

    :raises TrainingJobError: the trigger's own error, or one that says that the event proves nothing.
    """
    if isinstance(event, dict) and event.get("version") == VERSION:
        if "error" in event:
            known = {cls.__name__: cls for cls in exceptions.TrainingJobError.__subclasses__()}
            error_class = known.get(event["error"], exceptions.TrainingJobError)
            raise error_class(str(event.get("message")))
        with contextlib.suppress(ValidationError):
            return Outcome.model_validate_json(event.get("outcome", ""))
    raise exceptions.TrainingJobError(f"The trigger's event does not say how the job ended: {event!r:.300}")
