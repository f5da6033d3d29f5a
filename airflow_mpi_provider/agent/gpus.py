"""What the output of ``nvidia-smi --query-gpu`` says about the health and the load of a pod's GPUs.

A fault costs the job a pod, so whatever is not understood counts as healthy.
"""

from __future__ import annotations

import re
from typing import Iterator, Mapping, NamedTuple, Sequence

from .readings import GpuLoad

_INDEX = "index"
_UUID = "uuid"
_MEMORY = "memory.used"
_TEMPERATURE = "temperature.gpu"
"""A GPU that needs a reset says so in place of its temperature, while it may still report its memory."""
_UNCORRECTED_ERRORS = "ecc.errors.uncorrected.volatile.total"
_REMAP_PENDING = "remapped_rows.pending"
_REMAP_FAILURE = "remapped_rows.failure"
_RECOVERY_ACTION = "gpu_recovery_action"
FIELDS = (
    _INDEX,
    _UUID,
    _MEMORY,
    _TEMPERATURE,
    _UNCORRECTED_ERRORS,
    _REMAP_PENDING,
    _REMAP_FAILURE,
    _RECOVERY_ACTION,
)
_UTILIZATION = "utilization.gpu"
LOAD_FIELDS = (_INDEX, _MEMORY, _UTILIZATION)

MAX_OUTPUT = 64 * 1024
"""Bytes of output above which none of it is used."""
_MAX_TEXT = 300
_FREED_MIB = 512
"""A GPU's memory counts as freed when it holds less than this beyond what it held without our ranks."""

_ERROR_CELLS = {
    "[GPU is lost]": "is lost",
    "[GPU requires reset]": "needs a reset",
    "[Unknown Error]": "does not answer",
    "ERR!": "does not answer",
}
_RECOVERY_WORDS = {
    "reboot": "needs a reboot of its node",
    "reset": "needs a reset",
    "drain": "needs to be drained",
    "recover": "needs to be recovered",
}
"""Each of NVML's actions but None has one of these words, as in "Drain P2P" and "Drain and Reset"."""
_FLAGS = {"Yes": True, "1": True, "No": False, "0": False}
_NO_GPU_SETTINGS = ("none", "void", "")

_NO_DEVICES = "No devices were found"
_NO_HANDLE = re.compile(r"Unable to determine the device handle[ -~]*")
_UNKNOWN_FIELD = re.compile(rb'Field "([\w.]+)" is not a valid field to query')
_NUMBER = re.compile(r"[0-9]{1,20}")
_GPU_ID = re.compile(r"(GPU|MIG)-[0-9A-Za-z-]{1,40}")
_WORDS = re.compile(r"[0-9A-Za-z ]{1,40}")


class Health(NamedTuple):
    fault: str = ""
    warning: str = ""


class Gpu(NamedTuple):
    """One row of the output. None stands for a value that the GPU or its driver does not report."""

    name: str
    """Such as ``GPU 3 (GPU-1234)``, with the whole UUID."""
    used_mib: int | None = None
    utilization: int | None = None
    uncorrected_errors: int | None = None
    is_remap_pending: bool | None = None
    has_remap_failed: bool | None = None
    recovery_action: str | None = None
    error: tuple[str, str] | None = None
    """The first field that has an error in place of its value, and that error."""


class Reading(NamedTuple):
    """The default stands for a call that has told us nothing."""

    gpus: Sequence[Gpu] = ()
    lists_all: bool = False
    """Whether a GPU that is not in `gpus` is known to be absent."""
    unreachable: Sequence[str] = ()
    """The messages about GPUs that nvidia-smi could not open."""

    @property
    def loads(self) -> list[GpuLoad]:
        """Empty unless every GPU is known."""
        return [
            GpuLoad(gpu.utilization, None if gpu.used_mib is None else gpu.used_mib * 2**20)
            for gpu in (self.gpus if self.lists_all else ())
        ]


def arguments(fields: Sequence[str]) -> list[str]:
    return [f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]


def without_refused(fields: Sequence[str], output: bytes) -> Sequence[str]:
    """The fields, less one that this output calls unknown. The index stays, since every driver has it."""
    match = _UNKNOWN_FIELD.search(output)
    refused = match[1].decode() if match else None
    return tuple(field for field in fields if field != refused or field == _INDEX)


def parse(fields: Sequence[str], output: bytes, exit_code: int) -> Reading:
    lines = _lines(output)
    if lines is None:
        return Reading()
    if lines == [_NO_DEVICES]:
        return Reading(lists_all=True)
    rows = (_parse_row(fields, line, position) for position, line in enumerate(lines))
    gpus = [gpu for gpu in rows if gpu]
    return Reading(
        gpus=gpus,
        lists_all=exit_code == 0 and len(gpus) == len(lines),
        unreachable=[match[0] for match in map(_NO_HANDLE.match, lines) if match],
    )


def _lines(output: bytes) -> list[str] | None:
    """The lines that are not blank. None if the output is too long, or is not text."""
    if len(output) > MAX_OUTPUT:
        return None
    try:
        text = output.decode()
    except UnicodeDecodeError:
        return None
    return [line.strip() for line in text.split("\n") if line.strip()]


def _parse_row(fields: Sequence[str], line: str, position: int) -> Gpu | None:
    values = [value.strip() for value in line.split(",")]
    if len(values) != len(fields):
        return None
    cells = dict(zip(fields, values))
    index = position if cells[_INDEX] in _ERROR_CELLS else _number(cells[_INDEX])
    if index is None:
        return None
    uuid = cells.get(_UUID, "")
    action = cells.get(_RECOVERY_ACTION, "")
    errors = [(field, value) for field, value in cells.items() if value in _ERROR_CELLS]
    return Gpu(
        name=f"GPU {index} ({uuid})" if _GPU_ID.fullmatch(uuid) else f"GPU {index}",
        used_mib=_number(cells.get(_MEMORY, "")),
        utilization=_number(cells.get(_UTILIZATION, "")),
        uncorrected_errors=_number(cells.get(_UNCORRECTED_ERRORS, "")),
        is_remap_pending=_FLAGS.get(cells.get(_REMAP_PENDING, "")),
        has_remap_failed=_FLAGS.get(cells.get(_REMAP_FAILURE, "")),
        recovery_action=action if _WORDS.fullmatch(action) else None,
        error=errors[0] if errors else None,
    )


def _number(cell: str) -> int | None:
    return int(cell) if _NUMBER.fullmatch(cell) else None


class History:
    """Judges a pod's readings against its earlier ones."""

    def __init__(self, visible_devices: str | None) -> None:
        """:param visible_devices: the pod's NVIDIA_VISIBLE_DEVICES, or None if that is not set."""
        self._expects_gpus = visible_devices not in _NO_GPU_SETTINGS
        self._most_rows = 0
        self._before_run: dict[str, Gpu] = {}
        self._before_first_run: dict[str, Gpu] | None = None
        self._given_warnings: set[str] = set()

    def must_wait(self, reading: Reading, *, follows_other_ranks: bool) -> bool:
        """Whether new ranks should wait for memory of earlier ones. They do not wait for a faulty GPU."""
        self._count(reading)
        if self._faults(reading, before={}):
            return False
        return bool(self._not_freed(reading, follows_other_ranks))

    def before_run(self, reading: Reading, *, follows_other_ranks: bool) -> Health:
        """Judge the last reading before ranks start, and keep it for `after_run`."""
        self._count(reading)
        self._before_run = {gpu.name: gpu for gpu in reading.gpus}
        if faults := self._faults(reading, before={}):
            return Health(fault=_joined(faults))
        warnings = [warning for gpu in reading.gpus for warning in _earlier_damage(gpu)]
        for gpu in self._not_freed(reading, follows_other_ranks):
            warnings.append(f"the memory of {gpu.name} has not been freed")
        if self._before_first_run is None:
            self._before_first_run = self._before_run
        new_warnings = [warning for warning in warnings if warning not in self._given_warnings]
        self._given_warnings.update(new_warnings)
        return Health(warning=_joined(new_warnings))

    def after_run(self, reading: Reading) -> Health:
        self._count(reading)
        return Health(fault=_joined(self._faults(reading, self._before_run)))

    def _count(self, reading: Reading) -> None:
        self._most_rows = max(self._most_rows, len(reading.gpus))

    def _faults(self, reading: Reading, before: Mapping[str, Gpu]) -> list[str]:
        faults = [f"a GPU cannot be reached ({message})" for message in reading.unreachable]
        faults += self._missing_gpus(reading)
        for gpu in reading.gpus:
            of_gpu = list(_present_faults(gpu))
            if gpu.name in before:
                of_gpu += _new_damage(gpu, before[gpu.name])
            # A GPU's further faults mostly follow from its first.
            faults += of_gpu[:1]
        return faults

    def _missing_gpus(self, reading: Reading) -> Iterator[str]:
        if not reading.lists_all:
            return
        rows = len(reading.gpus)
        if rows < self._most_rows:
            yield f"a GPU has disappeared (nvidia-smi lists {rows}, and listed {self._most_rows} before)"
        elif rows == 0 and self._expects_gpus:
            yield "nvidia-smi finds no GPU"

    def _not_freed(self, reading: Reading, follows_other_ranks: bool) -> list[Gpu]:
        if self._before_first_run is None and not follows_other_ranks:
            return []
        # What a GPU held before this pod's first run belongs to others who share it.
        of_others = {name: gpu.used_mib or 0 for name, gpu in (self._before_first_run or {}).items()}
        return [gpu for gpu in reading.gpus if (gpu.used_mib or 0) - of_others.get(gpu.name, 0) >= _FREED_MIB]


def _present_faults(gpu: Gpu) -> Iterator[str]:
    """The faults that need no earlier reading, with the most specific first."""
    action_words = (gpu.recovery_action or "").lower().split()
    for word, need in _RECOVERY_WORDS.items():
        if word in action_words:
            yield f"{gpu.name} {need} ({_RECOVERY_ACTION} is {gpu.recovery_action})"
    if gpu.error:
        field, error = gpu.error
        yield f"{gpu.name} {_ERROR_CELLS[error]} ({field} is {error})"
    if gpu.has_remap_failed:
        yield f"{gpu.name} has faulty memory that it could not replace ({_REMAP_FAILURE} is set)"


def _new_damage(gpu: Gpu, before: Gpu) -> Iterator[str]:
    old_errors = before.uncorrected_errors
    errors = gpu.uncorrected_errors
    if old_errors is not None and errors is not None and errors > old_errors:
        change = f"{_UNCORRECTED_ERRORS} rose from {old_errors} to {errors}"
        yield f"{gpu.name} had an uncorrectable memory error during the run ({change})"
    if gpu.is_remap_pending and before.is_remap_pending is False:
        yield f"{gpu.name} found faulty memory during the run ({_REMAP_PENDING} is set)"


def _earlier_damage(gpu: Gpu) -> Iterator[str]:
    if gpu.uncorrected_errors:
        count = f"{_UNCORRECTED_ERRORS} is {gpu.uncorrected_errors}"
        yield f"{gpu.name} has had uncorrectable memory errors ({count})"
    if gpu.is_remap_pending:
        yield f"{gpu.name} has faulty memory that its next reset will replace ({_REMAP_PENDING} is set)"


def _joined(clauses: Sequence[str]) -> str:
    """As many whole clauses as fit, and the number of the others."""
    text = ""
    for shown in range(len(clauses), 0, -1):
        text = "; ".join(clauses[:shown])
        if shown < len(clauses):
            text += f"; and {len(clauses) - shown} more"
        if len(text) <= _MAX_TEXT:
            break
    return text[:_MAX_TEXT]
