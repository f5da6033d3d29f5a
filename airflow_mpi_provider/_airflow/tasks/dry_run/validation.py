"""Validates parameters of which a part is not known, and reports only what no run could mend."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from airflow_mpi_provider._airflow.compat.names import code_reader, defaults
from airflow_mpi_provider._airflow.tasks.dry_run.run_time_value import PLACEHOLDER
from airflow_mpi_provider._airflow.tasks.dry_run.stand_ins import (
    INVALID,
    Parameters,
    StandIns,
    without_unknown_keys,
)
from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.spec.alternatives import ParsedTask
from airflow_mpi_provider.job.spec.documents import parse_documents
from airflow_mpi_provider.job.spec.problems import invalid
from airflow_mpi_provider.job.spec.values import parse_literal
from airflow_mpi_provider.runner.parsing.parse import parse_task

_HEADING = str(invalid([]))
_REQUIRED = re.compile(r"(\w+): is required")
_DEPENDED_ON = ("image", "command", "code", "workers", "slots_per_worker")
"""The parameters whose absence can make another one invalid."""
_NEED_THE_MANIFEST = ("manifest", "launcher", "master", "backoff_limit")
"""These take further values beside a manifest, so they cannot be judged without it."""


@dataclass(frozen=True)
class Validated:
    mistakes: Sequence[str] = ()
    task: ParsedTask | None = None
    """None if there are mistakes, or if no stand-ins make a valid job."""
    has_guessed_layout: bool = False
    """The job's pods or their back end are a guess, so a back end's refusal of them proves nothing."""


def mistakes_in(error: Exception) -> list[str]:
    return [line.strip() for line in str(error).splitlines() if line != _HEADING]


class Validator:
    """It serves all tasks of a DAG, and reads a folder of code only once for them."""

    def __init__(self, folder: Path) -> None:
        """:param folder: what local paths are relative to."""
        self._folder = folder
        self._settings = defaults()
        self._code_reader = code_reader()

    def validate(self, kind: str | None, given: Parameters, *, may_have_more: bool) -> Validated:
        """:param may_have_more: a run can add parameters that are absent here."""
        parameters: Parameters = without_unknown_keys(given)
        if _is_unknown_text(parse_literal(parameters.get("job_defaults"))):
            del parameters["job_defaults"]
            may_have_more = True
        if _is_unknown_text(parameters.get("manifest")):
            documents = _documents(parameters["manifest"])
            if not documents:
                return Validated(self._mistakes_beside_manifest(parameters))
            parameters["manifest"] = documents
        if _is_code_unknown(parameters, may_have_more=may_have_more):
            # They may name files in the code.
            parameters["requirements"] = []
        if may_have_more:
            for line in self._parse(kind, parameters).mistakes:
                if required := _REQUIRED.match(line):
                    parameters[required[1]] = PLACEHOLDER
        return self._with_stand_ins(kind, parameters, may_have_more=may_have_more)

    def _with_stand_ins(self, kind: str | None, parameters: Parameters, *, may_have_more: bool) -> Validated:
        stand_ins = StandIns(parameters)
        parsed = self._parse(kind, stand_ins.filled())
        while stand_ins.try_next(parsed.mistakes):
            parsed = self._parse(kind, stand_ins.filled())
        if parsed.task and not stand_ins.mistakes:
            layout = {
                *parsed.task.spec.sizes,
                "min_workers",
                "scheduling",
                "backend",
                "manifest",
                "job_defaults",
                "alternatives",
            }
            return replace(parsed, has_guessed_layout=may_have_more or bool(layout & stand_ins.guessed))
        mistakes = [line for line in parsed.mistakes if not stand_ins.explains(line)]
        if stand_ins.guessed or may_have_more:
            # A guess may be the cause, as 2 workers are for a command that asks for 8 ranks.
            absent = dict.fromkeys(_DEPENDED_ON if may_have_more else (), INVALID)
            certain = self._parse(kind, _over(absent, stand_ins.without_guesses())).mistakes
            mistakes = [line for line in mistakes if line in certain]
        if "manifest" in parameters:
            # Validation ends at a manifest that it cannot read.
            mistakes += self._mistakes_beside_manifest(parameters)
        return Validated(list(dict.fromkeys([*stand_ins.mistakes, *mistakes])))

    def _mistakes_beside_manifest(self, parameters: Parameters) -> Sequence[str]:
        """Only the manifest tells the job's kind, so the kind that fits the other parameters best is used."""
        others = {name: value for name, value in parameters.items() if name not in _NEED_THE_MANIFEST}
        by_kind = [self.validate(kind, others, may_have_more=True).mistakes for kind in FRAMEWORKS]
        return min(by_kind, key=len)

    def _parse(self, kind: str | None, parameters: Parameters) -> Validated:
        try:
            task = parse_task(kind, parameters, self._folder, self._settings, self._code_reader)
        except InvalidJobError as error:
            return Validated(mistakes_in(error))
        return Validated((), task)


def _over(lowest: Parameters, parameters: Parameters) -> Parameters:
    """The parameters, with these values for those that neither they nor their ``job_defaults`` have."""
    job_defaults = _job_defaults(parameters)
    return {name: value for name, value in lowest.items() if name not in job_defaults} | parameters


def _job_defaults(parameters: Parameters) -> Parameters:
    job_defaults = parse_literal(parameters.get("job_defaults"))
    return job_defaults if isinstance(job_defaults, dict) else {}


def _is_code_unknown(parameters: Parameters, *, may_have_more: bool) -> bool:
    code = parse_literal((_job_defaults(parameters) | parameters).get("code"))
    if code is None:
        return may_have_more
    return _is_unknown_text(code.get("path") if isinstance(code, dict) else code)


def _is_unknown_text(value: Any) -> bool:
    return isinstance(value, str) and PLACEHOLDER in value


def _documents(text: str) -> list[Any]:
    """A manifest's text as values, each of which can have a stand-in. Nothing for a file's path."""
    try:
        documents = parse_documents(text.encode(errors="surrogatepass"), "the manifest's text")
    except InvalidJobError:
        return []
    return documents if all(isinstance(each, dict) for each in documents) else []
