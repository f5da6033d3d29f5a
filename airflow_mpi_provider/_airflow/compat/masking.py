"""Hiding what Airflow knows to be secret."""

import json
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from airflow.sdk import Context, Variable

from airflow_mpi_provider._airflow.compat import VERSION, needed_for
from airflow_mpi_provider._airflow.compat.names import BaseHook
from airflow_mpi_provider.exceptions import InvalidJobError

HIDDEN = "***"
Redact = Callable[[str], str]


def redact(text: str, name: str | None = None) -> str:
    """:param name: what the text is called, which may mark all of it as secret."""
    with needed_for("masking secrets"):
        if TYPE_CHECKING or VERSION >= (3, 1):
            from airflow.sdk._shared.secrets_masker import redact
        else:
            from airflow.sdk.execution_time.secrets_masker import redact
    return str(redact(text, name))


def hide_all(_: str) -> str:
    """Stands in for `redact` in a process that cannot read one of the job's secrets."""
    return HIDDEN


def masked_data(value: Any, redact: Redact = redact) -> Any:
    """A user's JSON value with the secrets hidden, also those that are keys or numbers.

    >>> masked_data({"pin": [12345, 0.12345], "12345": None}, lambda text: text.replace("12345", HIDDEN))
    {'pin': ['***', 0.12345], '***': None}
    """
    if isinstance(value, dict):
        return {redact(str(key)): masked_data(item, redact) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked_data(item, redact) for item in value]
    if isinstance(value, str):
        return redact(value)
    is_number = type(value) in (int, float)
    return HIDDEN if is_number and redact(str(value).removesuffix(".0")) == HIDDEN else value


def is_secret(text: str, name: str | None = None) -> bool:
    return bool(text) and redact(text, name) != text


def read_masked(source: str) -> str:
    """A connection's field or a Variable, as `Variable.in_airflow` names it. It is masked from then on."""
    kind, _, name = source.partition(":")
    if kind == "variable":
        value = Variable.get(name)
    else:
        conn_id, _, field = name.rpartition(":")
        value = _connection_field(conn_id, field)
    text = value if isinstance(value, str) else json.dumps(value)
    _mask(text)
    return text


def _connection_field(conn_id: str, field: str) -> Any:
    connection = BaseHook.get_connection(conn_id)
    # Reading the extras makes Airflow mask the secrets among them, whichever field is asked for.
    extra = connection.extra_dejson
    if field.startswith("extra."):
        value = extra.get(field.removeprefix("extra."))
    elif field == "uri":
        value = connection.get_uri()
    else:
        value = getattr(connection, field)
    if value is None:
        raise InvalidJobError(f"env_vars: the connection {conn_id} has no {field}.")
    return value


def _mask(value: Any, name: str | None = None) -> None:
    """:param name: a Variable's name. The value is then masked only if that or a key marks a secret."""
    with needed_for("masking secrets"):
        if TYPE_CHECKING or VERSION >= (3, 1):
            from airflow.sdk.log import mask_secret
        else:
            from airflow.sdk.execution_time.secrets_masker import mask_secret
    mask_secret(value, name)


def _mask_connection(connection: Any) -> None:
    if connection.password:
        _mask([connection.password, quote(connection.password, safe="")])
    _mask(connection.extra_dejson)


def recording_sources(context: Context, sources: set[str]) -> Context:
    """The context, with ``conn`` and ``var`` noting where templates get secrets from.

    Masks are kept for each process, so a triggerer has to read the same sources to know them. They are set
    here too, since Airflow 3.0 sets those for its database's values only in the task's supervisor.
    """
    recording = context.copy()
    if "conn" in context:
        recording["conn"] = _Recording(context["conn"], "connection", sources)
    if "var" in context:
        recording["var"] = {form: _Recording(each, form, sources) for form, each in context["var"].items()}
    return recording


def mask_sources(sources: Iterable[str]) -> None:
    """Read and mask what `recording_sources` has noted."""
    for source in sources:
        kind, _, name = source.partition(":")
        if kind in ("field", "variable"):
            read_masked(source)
        elif kind == "connection":
            _mask_connection(BaseHook.get_connection(name))
        else:
            _mask(Variable.get(name, deserialize_json=kind == "json"), name)


class _Recording:
    """Stands in for ``conn``, ``var.value`` or ``var.json`` in a template.

    Its attributes have mangled names, so that they hide no connection or Variable.
    """

    def __init__(self, accessor: Any, kind: str, sources: set[str]) -> None:
        self.__accessor = accessor
        self.__kind = kind
        self.__sources = sources

    def __getattr__(self, name: str) -> Any:
        return self.__noted(name, getattr(self.__accessor, name))

    def get(self, name: str, *default: Any, **options: Any) -> Any:
        value = self.__accessor.get(name, *default, **options)
        is_default = value in (*default, *options.values())
        return value if is_default else self.__noted(name, value)

    def __noted(self, name: str, value: Any) -> Any:
        is_connection = hasattr(value, "conn_id")
        if self.__kind != "connection":
            _mask(value, name)
        elif is_connection:
            _mask_connection(value)
        if is_connection or is_secret(str(value)):
            self.__sources.add(f"{self.__kind}:{name}")
        return value
