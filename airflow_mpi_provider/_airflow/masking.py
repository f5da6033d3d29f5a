"""Hiding what Airflow knows to be secret."""

from typing import TYPE_CHECKING

from airflow_mpi_provider._airflow import VERSION, needed_for


def redact(text: str, name: str | None = None) -> str:
    """:param name: what the text is called, which may mark all of it as secret."""
    with needed_for("masking secrets"):
        if TYPE_CHECKING or VERSION >= (3, 1):
            from airflow.sdk._shared.secrets_masker import redact
        else:
            from airflow.sdk.execution_time.secrets_masker import redact
    return str(redact(text, name))
