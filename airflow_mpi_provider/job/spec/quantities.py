"""Requests and limits."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, model_validator
from typing_extensions import Self

from airflow_mpi_provider.job.spec.spelling import numeric_value
from airflow_mpi_provider.job.spec.values import ParsedLiteral, QualifiedName, Text, Value, parse_literal

GPU = "nvidia.com/gpu"
BINARY_UNITS = {f"{letter}i": Decimal(1024) ** power for power, letter in enumerate("KMGTPE", 1)}
_UNITS = {"m": Decimal("0.001"), "": Decimal(1)} | BINARY_UNITS
_UNITS |= {letter: Decimal(1000) ** power for power, letter in enumerate("kMGTPE", 1)}
_QUANTITY = re.compile(rf"((?:\d+\.?\d*|\.\d+)(?:[eE]\+?\d{{1,2}})?)({'|'.join(_UNITS)})")
_STANDARD = ("cpu", "memory", "ephemeral-storage")
_FEWEST_BYTES = 10**6
_MOST_CORES = 10**4


def amount(quantity: str) -> Decimal:
    """The number that a Kubernetes quantity stands for.

    >>> amount("500m"), amount("2Ki")
    (Decimal('0.500'), Decimal('2048'))
    """
    match = _QUANTITY.fullmatch(quantity)
    if match is None:
        raise ValueError(f"{quantity!r:.60} is not a quantity; {_suggested(quantity)}")
    return Decimal(match[1]) * _UNITS[match[2]]


def _suggested(quantity: str) -> str:
    if re.search(r"\d,\d", quantity):
        return "write it without a comma, and a fraction with a point, as in 0.5"
    if size := re.fullmatch(r"(?i)(\d{1,9}(?:\.\d{1,9})?) ?([kmgt])i?b?", quantity):
        return f'did you mean "{size[1]}{size[2].upper()}i"?'
    return 'write it like 2, "500m" or "32Gi"'


def plausible(name: str, quantity: str) -> str:
    """Refuses an amount that is valid, but with which no container can run."""
    number, size = quantity.rstrip("imkKMGTPE"), amount(quantity)
    if name == "cpu" and (size >= _MOST_CORES or quantity[len(number) :] not in ("", "m")):
        raise ValueError(f'{quantity} is {size:,f} cores; did you mean "{number}m" (thousandths of a core)?')
    if name != "cpu" and name in _STANDARD and (0 < size < _FEWEST_BYTES or (size % 1 and "m" in quantity)):
        likely = f'"{number}Mi"' + ("" if "m" in quantity else f' or "{number}Gi"')
        reason = ', since "m" means thousandths' if "m" in quantity else ""
        raise ValueError(f"{quantity} is {size.normalize():,f} bytes{reason}; did you mean {likely}?")
    return quantity


def _quantity(text: str) -> str:
    amount(text.strip())
    return text.strip()


def _resource_name(name: str) -> str:
    if name == "gpu":
        return GPU
    if name not in _STANDARD and "/" not in name and not name.startswith("hugepages-"):
        raise ValueError(
            "unknown resource; use cpu, memory, gpu, ephemeral-storage or a name like amd.com/gpu"
        )
    return name


Quantity = Annotated[Text, BeforeValidator(numeric_value), AfterValidator(_quantity)]
Size = Annotated[Quantity, AfterValidator(lambda quantity: plausible("memory", quantity))]
Amounts = Annotated[dict[Annotated[QualifiedName, AfterValidator(_resource_name)], Quantity], ParsedLiteral]


class Resources(Value):
    requests: Amounts = {}
    limits: Amounts = {}

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, data: Any) -> Any:
        data = parse_literal(data)
        if not isinstance(data, dict):
            return data
        data = {key: value for key, value in data.items() if value is not None}
        return data if {"requests", "limits"} & set(data) else {"requests": data, "limits": data}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        # Devices cannot be overcommitted, so Kubernetes wants a limit beside each request for one.
        devices = {name: quantity for name, quantity in self.requests.items() if name not in _STANDARD}
        limits = self.limits
        limits.update(devices | limits)
        for name, quantity in (*self.requests.items(), *limits.items()):
            plausible(name, quantity)
        for name in self.requests | limits:
            request = amount(self.requests.get(name) or limits[name])
            limit = amount(limits[name]) if name in limits else request
            if name not in _STANDARD and (request % 1 or limit % 1):
                raise ValueError(f"{name} must be a whole number")
            if request > limit or (name in devices and request != limit):
                relation = "equal" if name in devices else "not exceed"
                raise ValueError(f"the request for {name} must {relation} its limit, {limits[name]}")
        return self

    @property
    def gpus(self) -> int:
        return sum(int(amount(count)) for name, count in self.limits.items() if name.endswith("/gpu"))
