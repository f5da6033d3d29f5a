"""``requirements``: what pip installs in each pod."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from airflow_mpi_provider.job.spec.files import MAX_FILES_BYTES, TOO_LARGE, given_path
from airflow_mpi_provider.job.spec.values import Text, matching, parse_literal


def _requirements(value: Any, info: ValidationInfo) -> Any:
    """If the value is the path of a requirements file, return that file's lines without comments."""
    value = parse_literal(value)
    if not isinstance(value, str | Path):
        return value
    local = given_path(str(value), info)
    try:
        if not local.is_file():
            raise ValueError(f'there is no file at {local}; give a path, or a list such as ["numpy", "tqdm"]')
        if local.stat().st_size > MAX_FILES_BYTES:
            raise ValueError(f"{local} is too large: {TOO_LARGE}")
        text = local.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"{error!s:.300}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{local} is not UTF-8 text; save it as that") from None
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.replace("\\\n", " ").splitlines())
    return [line for line in lines if line]


def _requirement(line: str) -> str:
    if re.match(r"(-r|-c|--requirement|--constraint)[ =]*(?!/|\w+://|code/)[^ =]", line):
        raise ValueError(f"`{line:.80}` names a file that does not travel with the job; list its lines here")
    return line


Requirements = Annotated[
    tuple[Annotated[Text, matching(r".*\S.*", 50_000, "one line"), AfterValidator(_requirement)], ...],
    BeforeValidator(_requirements, json_schema_input_type=list[str] | str),
]
