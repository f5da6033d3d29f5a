"""A job's size in words, for the log and the terminal."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.quantities import BINARY_UNITS, amount

_SHOWN_NAMES = 5


@dataclass
class _Total:
    """How much of one resource all of a job's pods ask for."""

    request: Decimal = Decimal(0)
    limit: Decimal = Decimal(0)


def describe(spec: JobSpec) -> str:
    groups = spec.groups()
    sentences = [f"Size: {_size(spec, groups)}.", f"Total requests/limits: {_resources(groups)}."]
    if spec.code and spec.code.archive and spec.code.archive.survey.left_out:
        sentences.append(_left_out(spec.code.archive.survey.left_out))
    return " ".join(sentences)


def _size(spec: JobSpec, groups: Sequence[Group]) -> str:
    roles: Counter[str] = Counter()
    for group in groups:
        # A PyTorchJob without a Master is led by its first worker.
        is_first_worker = spec.manifest and not spec.manifest.source(group)
        role = "worker" if is_first_worker else group.role
        roles[role] += group.replicas
    by_role = ", ".join(_counted(count, role) for role, count in roles.items())
    text = f"{_counted(roles.total(), 'pod')} ({by_role})"
    slots = sum(group.replicas * group.slots for group in groups)
    if slots:
        text += f", {_counted(slots, 'slot')}"
    if spec.optional_workers:
        text += f", of which up to {_counted(spec.optional_workers, 'worker')} may be missing"
    return text


def _resources(groups: Sequence[Group]) -> str:
    totals: defaultdict[str, _Total] = defaultdict(_Total)
    for group in groups:
        limits = group.resources.limits
        # Kubernetes takes a limit for the request, where there is none.
        requests = limits | group.resources.requests
        for name, quantity in requests.items():
            totals[name].request += group.replicas * amount(quantity)
        for name, quantity in limits.items():
            totals[name].limit += group.replicas * amount(quantity)
    parts = []
    gpus = Decimal(0)
    for name in sorted(totals):
        if name.endswith("/gpu"):
            gpus += totals[name].limit
        else:
            parts.append(f"{name.replace('cpu', 'CPU')} {_request_and_limit(name, totals[name])}")
    parts.append(_counted(int(gpus), "GPU") if gpus else "no GPUs")
    return ", ".join(parts)


def _left_out(names: list[str]) -> str:
    folders = sum(name.endswith("/") for name in names)
    counts = {"file": len(names) - folders, "folder": folders}
    how_many = " and ".join(_counted(count, noun) for noun, count in counts.items() if count)
    shown = ", ".join(f"{name!r:.80}" for name in names[:_SHOWN_NAMES])
    more = ", …" if len(names) > _SHOWN_NAMES else ""
    return (
        f"Code: {how_many} left out by .gitignore or code.exclude ({shown}{more}); "
        "code.include brings them back."
    )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _request_and_limit(name: str, total: _Total) -> str:
    """Bytes are shown in the largest binary unit in which both amounts are whole numbers."""
    unit = ""
    is_bytes = name != "cpu" and "/" not in name
    if is_bytes and total.request:
        for candidate, size in BINARY_UNITS.items():
            if total.request % size == 0 and total.limit % size == 0:
                unit = candidate
    divisor = BINARY_UNITS.get(unit, 1)
    request = (total.request / divisor).normalize()
    limit = (total.limit / divisor).normalize()
    return f"{request:f}{unit}/{limit:f}{unit}"
