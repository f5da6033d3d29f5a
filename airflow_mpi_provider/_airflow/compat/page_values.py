"""The values that a task or its trigger stores for the page, without anything that Airflow masks."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from airflow_mpi_provider._airflow.compat.masking import HIDDEN, Redact, masked_data, redact
from airflow_mpi_provider.exceptions import public_name
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.stored.status import Outcome, Status, TaskError

_REPORTED = ("result", "metrics", "history")
"""The fields of a status whose keys and numbers the program has chosen too."""
_OWN_WORDS = ("job", "state", "cause")
"""The fields that hold no text of the program's. With a part masked, they could not be read again."""
_MAX_PARAMETERS = 100
_MAX_PARAMETER_LENGTH = 300
_MAX_ERROR_LENGTH = 16_000


def masked_status(status: Status, redact: Redact = redact) -> Status:
    fields = _masked_texts(status.model_dump(mode="json", exclude=set(_REPORTED)), redact)
    fields["result"] = masked_data(status.result, redact)
    fields["metrics"] = masked_data(status.metrics, redact)
    fields["history"] = {
        redact(name): _masked_curve(points, redact) for name, points in status.history.items()
    }
    return Status.model_validate(fields)


def _masked_texts(value: Any, redact: Redact) -> Any:
    if isinstance(value, dict):
        return {
            key: item if key in _OWN_WORDS else _masked_texts(item, redact) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_masked_texts(item, redact) for item in value]
    return redact(value) if value and isinstance(value, str) else value


def _masked_curve(points: Sequence[tuple[float, float]], redact: Redact) -> Sequence[tuple[float, float]]:
    # One search of the whole curve spares a search for each point.
    all_values = " ".join(str(value) for _, value in points)
    if redact(all_values) == all_values:
        return points
    return [(at, value) for at, value in points if masked_data(value, redact) != HIDDEN]


def before_clean_up(outcome: Outcome) -> Outcome:
    """What the page shows from the job's end until the task's. Only then is a function's value unpacked."""
    return outcome.model_copy(update={"result": None})


def task_error(error: BaseException) -> TaskError:
    return TaskError(name=public_name(error), message=redact(str(error))[:_MAX_ERROR_LENGTH])


def manifest_value(text: str, spec: JobSpec, arguments: Mapping[str, Any] = {}) -> dict[str, Any]:
    """:param arguments: those of a task's function, by name."""
    given = spec.model_dump(mode="json", exclude_defaults=True, exclude={"manifest", "files"})
    return {"version": 1, "yaml": text, "parameters": _as_texts(given), "arguments": _as_texts(arguments)}


def _as_texts(values: Mapping[str, Any]) -> dict[str, str]:
    return dict(islice(_flattened("", dict(values)), _MAX_PARAMETERS))


def _flattened(path: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each parameter as its dotted path and its masked text."""
    if not isinstance(value, dict):
        # The parts are masked first, since the text of a nested value escapes some of their characters.
        value = masked_data(value)
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        yield redact(path), redact(text, path)[:_MAX_PARAMETER_LENGTH]
        return
    for key, item in value.items():
        # An environment variable is shown under its name, without ".value".
        is_variables_value = key == "value" and "env_vars." in path
        yield from _flattened(path if is_variables_value else f"{path}.{key}".lstrip("."), item)
