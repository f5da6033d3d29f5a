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
_DEVICE = re.compile(r".*/(gpu|gaudi|i915|xe|neuron|neuroncore|neurondevice|Ascend\w+)")
"""The accelerators of which a rank drives one. JAX drives all of a pod's TPUs from one process."""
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
    size = amount(quantity)
    number = quantity.rstrip("imkKMGTPE")
    unit = quantity.removeprefix(number)
    if name == "cpu":
        if size >= _MOST_CORES or unit not in ("", "m"):
            raise ValueError(
                f'{quantity} is {size:,f} cores; did you mean "{number}m" (thousandths of a core)?'
            )
    elif name in _STANDARD:
        is_tiny = 0 < size < _FEWEST_BYTES
        if unit == "m" and (is_tiny or size % 1):
            raise ValueError(
                f'{quantity} is {size.normalize():,f} bytes, since "m" means thousandths; '
                f'did you mean "{number}Mi"?'
            )
        if is_tiny:
            raise ValueError(
                f'{quantity} is {size.normalize():,f} bytes; did you mean "{number}Mi" or "{number}Gi"?'
            )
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
        if "requests" in data or "limits" in data:
            return data
        return {"requests": data, "limits": data}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        # Devices cannot be overcommitted, so Kubernetes wants a limit beside each request for one.
        devices = {name: quantity for name, quantity in self.requests.items() if name not in _STANDARD}
        limits = self.limits
        for name, quantity in devices.items():
            limits.setdefault(name, quantity)
        for name, quantity in (*self.requests.items(), *limits.items()):
            plausible(name, quantity)
        for name in self.requests | limits:
            request = amount(self.requests.get(name) or limits[name])
            limit = amount(limits[name]) if name in limits else request
            if name not in _STANDARD and (request % 1 or limit % 1):
                raise ValueError(f"{name} must be a whole number")
            if name in devices and request != limit:
                raise ValueError(f"the request for {name} must equal its limit, {limits[name]}")
            if request > limit:
                raise ValueError(f"the request for {name} must not exceed its limit, {limits[name]}")
        return self

    def requested(self, name: str) -> float:
        """Kubernetes takes the limit for the request, where there is none."""
        return float(amount((self.limits | self.requests).get(name, "0")))

    @property
    def gpus(self) -> int:
        return sum(int(amount(count)) for name, count in self.limits.items() if name.endswith("/gpu"))

    @property
    def devices(self) -> int:
        """Its GPUs and other accelerators."""
        return sum(int(amount(count)) for name, count in self.limits.items() if is_device(name))


def is_device(resource: str) -> bool:
    return bool(_DEVICE.fullmatch(resource))
