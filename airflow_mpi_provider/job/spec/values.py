"""The small values that parameters are made of. Templates yield text, so each accepts text that spells it."""

import ast
import json
import re
from datetime import date, timedelta
from difflib import get_close_matches
from pathlib import PurePath, PurePosixPath
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError
from typing_extensions import Self

from airflow_mpi_provider.job.spec.spelling import numeric_value, read_json, typed

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = r"(\d+(?:\.\d+)?) ?(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?)?|d(?:ays?)?|w(?:eeks?)?) ?"
_CLOCK = re.compile(r"(?:(\d+) days?, )?(\d+):(\d\d):(\d\d(?:\.\d+)?)")
_LONGEST_SECONDS = 2**31 - 1
_LONGEST_FILE_NAME = 255
_LONGEST_PATH = 4000
MAX_ENTRIES = 10_000


def parse_literal(value: Any) -> Any:
    """The mapping or list that a string spells, as JSON or as Jinja prints one. Anything else is kept."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        for read in (read_json, ast.literal_eval):
            try:
                return read(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError):
                continue
    return value


def bounded(value: Any) -> Any:
    if isinstance(value, dict | list) and len(value) > MAX_ENTRIES:
        raise ValueError(
            f"has {len(value):,} entries, and the limit is {MAX_ENTRIES:,}; keep data in a file or on a mount"
        )
    return value


class Value(BaseModel):
    """A frozen group of parameters, whose unknown keys are errors that suggest the nearest known one."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, ser_json_bytes="base64")

    @field_validator("*", mode="before")
    @classmethod
    def _bounded(cls, value: Any, info: ValidationInfo) -> Any:
        # A long list of file names is a usual thing to give a program, and is cheap.
        return value if info.field_name in ("command", "args") else bounded(value)

    @model_validator(mode="wrap")
    @classmethod
    def _suggest(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            return validate(parse_literal(data))
        except ValidationError as error:
            raise ValidationError.from_exception_data(
                cls.__name__, [cls._reworded(problem) for problem in error.errors()]
            ) from None

    @classmethod
    def _reworded(cls, problem: ErrorDetails) -> InitErrorDetails:
        text = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if problem["type"] == "extra_forbidden":
            text = _unknown_key(str(problem["loc"][-1]), list(cls.model_fields))
        elif problem["type"] == "missing":
            text = "is required"
        elif problem["type"] in ("model_type", "dict_type"):
            text = "must be a mapping"
        elif problem["type"] == "tuple_type":
            text = "must be a list"
        kind = PydanticCustomError("parameter", "{text}", {"text": text})
        return InitErrorDetails(type=kind, loc=problem["loc"], input=None)


def _unknown_key(key: str, known: list[str]) -> str:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
    similar = get_close_matches(snake_case, known, 1)
    if not similar:
        similar = [name for name in known if snake_case in name]
    if similar:
        return f"unknown key; did you mean {similar[0]}?"
    return f"unknown key; use one of {', '.join(known)}"


def as_text(value: Any) -> str:
    """Native rendering and YAML turn text into numbers and dates, and an upstream task returns anything."""
    if isinstance(value, dict | list):
        value = json.dumps(typed(value), default=str)
    elif isinstance(value, date):
        value = value.isoformat()
    elif isinstance(value, int | float | PurePath):
        value = str(value)
    if not isinstance(value, str):
        raise ValueError(f"must be text, not {type(value).__name__}")
    if "\0" in value:
        raise ValueError("must not contain a NUL character")
    value.encode()  # A lone surrogate raises a ValueError here, and not at the API server.
    return value


def whole_number(value: Any) -> Any:
    value = numeric_value(value)
    is_other_text = isinstance(value, str) and not re.fullmatch(r"\s*[-+]?\d+(\.0*)?\s*", value)
    if isinstance(value, bool) or is_other_text:
        raise ValueError(f"must be a whole number, not {value!r:.60}")
    return value


def _seconds(value: Any) -> float | None:
    if value is None or (isinstance(value, str) and value.strip().lower() in ("", "none")):
        return None
    given = value.total_seconds() if isinstance(value, timedelta) else numeric_value(value)
    text = str(given).strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        seconds = float(text)
    elif re.fullmatch(f"(?:{_SPAN})+", text):
        seconds = sum(float(number) * _UNITS[unit[0]] for number, unit in re.findall(_SPAN, text))
    elif clock := _CLOCK.fullmatch(text):
        # A template prints a timedelta in this form.
        seconds = sum(
            float(part or 0) * _UNITS[unit] for part, unit in zip(clock.groups(), "dhms", strict=True)
        )
    else:
        raise ValueError(
            f'must be seconds, a timedelta or text such as "90s", "2h" or "1d12h", not {value!r:.60}'
        )
    if seconds > _LONGEST_SECONDS:
        raise ValueError("must be shorter than 68 years")
    return seconds


def matching(pattern: str, longest: int, remedy: str) -> AfterValidator:
    def check(value: str) -> str:
        if len(value) > longest or not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r:.80} is not valid; use {remedy}, at most {longest} characters")
        return value

    return AfterValidator(check)


def any_case(*choices: str) -> BeforeValidator:
    def choose(value: Any) -> str:
        for choice in choices:
            if str(value).strip().lower() == choice.lower():
                return choice
        raise ValueError(f"must be one of {', '.join(choices)}, not {value!r:.60}")

    return BeforeValidator(choose)


def _pod_path(value: str) -> str:
    path = PurePosixPath("/" + value.lstrip("/"))
    if not value.startswith("/") or len(path.parts) == 1 or ".." in path.parts or ":" in value:
        raise ValueError(f"{value!r:.80} must be an absolute path below /, without '..' or ':'")
    return short_names(str(path))


def short_names(path: str) -> str:
    encoded = path.encode()
    longest_name = max(len(name) for name in encoded.split(b"/"))
    if len(encoded) > _LONGEST_PATH or longest_name > _LONGEST_FILE_NAME:
        raise ValueError(f"a path may have {_LONGEST_PATH} bytes, and each name in it {_LONGEST_FILE_NAME}")
    return path


def _not_ours(key: str) -> str:
    if key.startswith("airflow-mpi/"):
        raise ValueError("keys that start with airflow-mpi/ are how jobs are tracked; use another")
    return key


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def as_in(model: str) -> BeforeValidator:
    """A validator for part of a manifest. Fields that are text in this client model keep their spelling."""
    return BeforeValidator(lambda value: typed(parse_literal(value), model))


_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_WORD = r"[A-Za-z0-9]([-\w.]*[A-Za-z0-9])?"

ParsedLiteral = BeforeValidator(parse_literal)
Text = Annotated[str, BeforeValidator(as_text, json_schema_input_type=str | float | bool)]
Filled = Annotated[Text, matching(r"(?s).*\S.*", 100_000, "text that is not empty")]
Whole = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(whole_number)]
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(whole_number)]
Port = Annotated[int, Field(ge=1, le=65535), BeforeValidator(numeric_value)]
Seconds = Annotated[float | None, BeforeValidator(_seconds, json_schema_input_type=float | str | None)]
PodPath = Annotated[Text, AfterValidator(_pod_path)]
Image = Annotated[Text, matching(r"\S+", 1000, "an image reference without spaces")]
DnsLabel = Annotated[Text, matching(_LABEL, 63, "lower-case letters, digits and inner hyphens")]
ObjectName = Annotated[Text, matching(rf"{_LABEL}(\.{_LABEL})*", 253, "lower-case letters, digits, - and .")]
QualifiedName = Annotated[
    Text,
    matching(
        rf"(?a)({_LABEL}(\.{_LABEL})*/)?(?=.{{1,63}}$){_WORD}",
        317,
        "a name of up to 63 letters, digits, -, _ and . after an optional domain/",
    ),
]
MetadataKey = Annotated[QualifiedName, AfterValidator(_not_ours)]
LabelValue = Annotated[
    Text,
    matching(f"(?a)({_WORD})?", 63, "letters, digits and inner -, _ and . (an annotation takes any text)"),
]
Labels = Annotated[dict[MetadataKey, LabelValue | None], ParsedLiteral]
Annotations = Annotated[dict[MetadataKey, Text | None], ParsedLiteral]
Raw = Annotated[dict[str, Any], BeforeValidator(lambda value: typed(without_nulls(parse_literal(value))))]
"""Part of a Kubernetes manifest, which the API server validates."""
