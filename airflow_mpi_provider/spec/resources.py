"""Requests and limits."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, model_validator
from typing_extensions import Self

from airflow_mpi_provider.spec.values import QualifiedName, Spelled, Text, Value, spelled

GPU = "nvidia.com/gpu"
BINARY_UNITS = {f"{letter}i": Decimal(1024) ** power for power, letter in enumerate("KMGTPE", 1)}
_UNITS = {"m": Decimal("0.001"), "": Decimal(1)} | BINARY_UNITS
_UNITS |= {letter: Decimal(1000) ** power for power, letter in enumerate("kMGTPE", 1)}
_QUANTITY = re.compile(rf"((?:\d+\.?\d*|\.\d+)(?:[eE]\+?\d{{1,2}})?)({'|'.join(_UNITS)})")
_STANDARD = ("cpu", "memory", "ephemeral-storage")


def amount(quantity: str) -> Decimal:
    """The number that a Kubernetes quantity stands for.

    >>> amount("500m"), amount("2Ki")
    (Decimal('0.500'), Decimal('2048'))
    """
    match = _QUANTITY.fullmatch(quantity)
    if match is None:
        raise ValueError(f'{quantity!r:.60} is not a quantity; write it like 2, "500m" or "32Gi"')
    return Decimal(match[1]) * _UNITS[match[2]]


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


Quantity = Annotated[Text, AfterValidator(_quantity)]
Amounts = Annotated[dict[Annotated[QualifiedName, AfterValidator(_resource_name)], Quantity], Spelled]


class Resources(Value):
    requests: Amounts = {}
    limits: Amounts = {}

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, data: Any) -> Any:
        data = spelled(data)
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
        for name in self.requests | limits:
            request = amount(self.requests.get(name) or limits[name])
            limit = amount(limits[name]) if name in limits else request
            if name != "cpu" and (request % 1 or limit % 1):
                hint = ' ("m" means thousandths; megabytes are "Mi")' if name in _STANDARD else ""
                raise ValueError(f"{name} must be a whole number{hint}")
            if request > limit or (name in devices and request != limit):
                relation = "equal" if name in devices else "not exceed"
                raise ValueError(f"the request for {name} must {relation} its limit, {limits[name]}")
        return self

    @property
    def gpus(self) -> int:
        return sum(int(amount(count)) for name, count in self.limits.items() if name.endswith("/gpu"))
