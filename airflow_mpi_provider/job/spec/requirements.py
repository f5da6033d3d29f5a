"""``requirements``: what pip installs in each pod."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, ValidationInfo, ValidatorFunctionWrapHandler, WrapValidator

from airflow_mpi_provider.agent.preparation.requirement_lines import IN_CODE_MARK, PACKAGE, reference_in
from airflow_mpi_provider.job.spec.files import given_path, local_path
from airflow_mpi_provider.job.spec.requirement_files import RequirementFiles, Surroundings, left_out
from airflow_mpi_provider.job.spec.values import Text, as_text, matching, parse_literal

_FILE_SUFFIXES = (".txt", ".in", ".toml", ".lock", ".pip")


def _requirements(value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    value = parse_literal(value)
    surroundings = _surroundings(info)
    try:
        if isinstance(value, str | Path):
            lines = list(_of_text(as_text(value), surroundings))
        else:
            lines = list(RequirementFiles(surroundings).of_lines(validate(value)))
    except OSError as error:
        raise ValueError(f"{error!s:.300}") from None
    return validate(lines)


def _surroundings(info: ValidationInfo) -> Surroundings:
    """A parameter that is not valid counts as not given."""
    earlier = info.data
    return Surroundings(
        base_dir=given_path(".", info),
        code=earlier.get("code"),
        has_setup=bool(earlier.get("setup")),
        starts_in_root=earlier.get("working_dir") in (None, "/") and earlier.get("manifest") is None,
        given_paths=(*earlier.get("files", ()), *earlier.get("mounts", ())),
    )


def _of_text(text: str, surroundings: Surroundings) -> Iterable[str]:
    """The text is a file beside the DAG, or a file in the code, or else one line for pip."""
    files = RequirementFiles(surroundings)
    places = [local_path(text, surroundings.base_dir)]
    if places[0].is_file():
        return files.of_file(places[0])
    if surroundings.code_folder:
        places.append(surroundings.code_folder / text)
        name = surroundings.name_in_code(places[1])
        if name and places[1].is_file():
            if not surroundings.sends(name):
                raise ValueError(f"is {left_out(name)}")
            return files.of_file(places[1])
    if _is_line(text):
        if surroundings.code is None and _needs_code(text):
            raise ValueError(f"`{text:.80}` names a path in the code, and the job has no valid `code`")
        return files.of_lines([text.strip()])
    if surroundings.fetches_code and text.endswith(_FILE_SUFFIXES) and not text.startswith(("/", "~")):
        return [f"-r {shlex.quote(text)}"]
    where = " or ".join(dict.fromkeys(map(os.path.normpath, places)))
    raise ValueError(f'there is no file at {where:.600}; give a path, or a list such as ["numpy", "tqdm"]')


def _is_line(text: str) -> bool:
    """Whether it is an option, or the relative path of a package. A bare name may be a mistyped file's."""
    line = text.strip()
    if "\n" in line:
        return False
    if line.startswith("-"):
        return True
    reference = reference_in(line)
    if reference is None or line.startswith(("/", "~")):
        return False
    return reference.option == PACKAGE and not line.endswith(_FILE_SUFFIXES)


def _needs_code(line: str) -> bool:
    reference = reference_in(line)
    return reference is not None and not reference.is_file_of_lines and not reference.path.startswith("/")


def _as_written(lines: tuple[str, ...]) -> list[str]:
    """A digest says nothing about where a line's file lies."""
    return [line.partition(IN_CODE_MARK)[0] for line in lines]


Requirements = Annotated[
    tuple[Annotated[Text, matching(r".*\S.*", 50_000, "one line")], ...],
    WrapValidator(_requirements, json_schema_input_type=list[str] | str),
    PlainSerializer(_as_written),
]
