"""A job's size in words, for the log and the terminal."""

from collections import Counter, defaultdict
from decimal import Decimal

from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.quantities import BINARY_UNITS, amount

_SHOWN_NAMES = 5


def describe(spec: JobSpec) -> str:
    roles: Counter[str] = Counter()
    totals: defaultdict[str, list[Decimal]] = defaultdict(lambda: [Decimal(0), Decimal(0)])
    slots = 0
    for group in spec.groups():
        # A PyTorchJob without a Master is led by its first worker.
        is_first_worker = spec.manifest and not spec.manifest.source(group)
        roles["worker" if is_first_worker else group.role] += group.replicas
        slots += group.replicas * group.slots
        # Kubernetes takes a limit for the request, where there is none.
        sides = (group.resources.limits | group.resources.requests, group.resources.limits)
        for side, amounts in enumerate(sides):
            for name, quantity in amounts.items():
                totals["GPUs" if name.endswith("/gpu") else name][side] += group.replicas * amount(quantity)
    gpus = totals.pop("GPUs", [0, 0])[1]
    pods = ", ".join(_counted(count, role) for role, count in roles.items())
    asked = [f"{name.replace('cpu', 'CPU')} {_both(name, *totals[name])}" for name in sorted(totals)]
    ranks = f", {_counted(slots, 'slot')}" if slots else ""
    size = (
        f"Size: {_counted(roles.total(), 'pod')} ({pods}){ranks}. "
        f"Total requests/limits: {', '.join((*asked, _counted(int(gpus), 'GPU') if gpus else 'no GPUs'))}."
    )
    return f"{size} {_left_out(spec.code.left_out)}" if spec.code and spec.code.left_out else size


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
    return f"{count} {noun}{'s' * (count != 1)}"


def _both(name: str, request: Decimal, limit: Decimal) -> str:
    fitting = [unit for unit, size in BINARY_UNITS.items() if not request % size and not limit % size]
    unit = fitting[-1] if fitting and name != "cpu" and "/" not in name and request else ""
    return "/".join(
        f"{(total / BINARY_UNITS.get(unit, 1)).normalize():f}{unit}" for total in (request, limit)
    )
