"""The messages between the lead and its workers. Both run the same agent, so these have no version."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence, Union, get_args

from . import frames

# The tasks that the lead can ask of a pod.
DRAIN = "drain"
KILL = "kill"
FREEZE = "freeze"
STACKS = "stacks"
SAMPLE = "sample"
MEASURE = "measure"  # A `Measured` comes before the answer.
CHECK_BEFORE_START = "check-before-start"  # This and the next two check the GPUs.
CHECK_BEFORE_RESTART = "check-before-restart"
CHECK_AFTER_RUN = "check-after-run"
CATCH_UP = "catch-up"  # There is nothing to do. The answer arrives after all that the pod has sent before.
WRITE_MARK = "write-mark"  # This and the rest work on the volume of `checkpoints`.
FIND_MARK = "find-mark"
SET_ASIDE = "set-aside"
SURVEY = "survey"
SURVEY_AFTER_RUN = "survey-after-run"
NOTE_TRAINER = "note-trainer"
ON_VOLUME = (WRITE_MARK, FIND_MARK, SET_ASIDE, SURVEY, SURVEY_AFTER_RUN, NOTE_TRAINER)

OUTPUT = "output"
"""The stream that carries the output of a pod's ranks."""


class Hello(NamedTuple):
    """A worker's first message on each connection."""

    name: str
    """The end of its pod's host name."""
    pod: str
    node: str
    worker_id: str
    lead_id: str | None
    """The lead that has taken it in, if one has."""
    position: str = ""
    """The name of the position that it held in its last run."""
    handover: Sequence[Any] | None = None
    """The fields of the last `succession.Handover` that it was given."""


class Welcome(NamedTuple):
    """The lead's answer to `Hello`."""

    lead_id: str
    refusal: str = ""
    """If the lead has no use for the worker, this and the next field are those of a `Bye`."""
    is_final: bool = True


class Heartbeat(NamedTuple):
    """A worker sends it, and the lead sends it back."""

    sent_at: float


class Data(NamedTuple):
    stream: str
    label: str
    """In `OUTPUT`, the rank or program that printed it."""
    payload: bytes
    """Empty at the end of the stream."""


class Credit(NamedTuple):
    """This much of a stream has been dealt with, so that more can be sent."""

    stream: str
    size: int


class Begin(NamedTuple):
    """The lead starts a run, and gives the pod its position in that."""

    tally: Sequence[Any]
    """The fields of an `events.Tally`."""
    name: str
    role: int
    role_index: int
    pod: int
    pods: int
    first_rank: int
    size: int
    address: str
    port: int
    is_per_pod: bool
    """The command runs once in each pod, also where the job's first plan said otherwise."""
    renamed_hosts: Mapping[str, str]
    """For each host of the job's first hostfile that has gone, the host that has taken its place, or ""."""


class RankStarted(NamedTuple):
    label: str
    """The rank's number, or the position's name for a program that runs once in the pod."""
    pid: int


class RankExited(NamedTuple):
    """The rank's launcher does not learn of this before the lead has answered with `Release`."""

    label: str
    pid: int
    code: int | None
    """None if its launcher has killed it."""


class Probed(NamedTuple):
    process: Sequence[Any]
    """The fields of a `facts.Process`."""


class Measured(NamedTuple):
    reading: Sequence[Any]
    """The fields of a `readings.Reading`."""


class Release(NamedTuple):
    pid: int


class Finished(NamedTuple):
    """All programs that the pod has started have ended, and their output has been sent."""


class LeftoversStopped(NamedTuple):
    """The pod is stopping what its ranks have left in the background."""


class Saved(NamedTuple):
    """The lead has learnt of a new checkpoint in this run."""


class Ask(NamedTuple):
    task: str
    argument: str = ""


class Answer(NamedTuple):
    task: str
    value: Any


class Terminating(NamedTuple):
    """The worker's pod has been told to stop."""


class Fenced(NamedTuple):
    """The worker has killed its ranks, because it had not heard the lead."""

    restarts: int
    """Identifies the run that those ranks belonged to."""
    silence: float


class Bye(NamedTuple):
    termination_message: str
    is_final: bool
    """No other try of the lead follows."""
    handover: Sequence[Any] | None = None
    """The fields of a `succession.Handover`, for the next lead."""


class RunCommand(NamedTuple):
    """A command that a launcher has given to our ``ssh``."""

    name: str
    payload: bytes


class CommandExited(NamedTuple):
    name: str
    code: int


class CloseCommand(NamedTuple):
    name: str


Message = Union[
    Hello,
    Welcome,
    Heartbeat,
    Data,
    Credit,
    Begin,
    RankStarted,
    RankExited,
    Probed,
    Measured,
    Release,
    Finished,
    LeftoversStopped,
    Saved,
    Ask,
    Answer,
    Terminating,
    Fenced,
    Bye,
    RunCommand,
    CommandExited,
    CloseCommand,
]
_KINDS = {kind.__name__: kind for kind in get_args(Message)}


class Envelope(NamedTuple):
    message: Message
    number: int = 0
    """Counts the messages that must arrive once and in order, from 1. The others have 0."""
    received: int = 0
    """The number of the last message that the sender has received."""


def encode(envelope: Envelope) -> bytes:
    message = envelope.message
    values: list[Any] = list(message)
    payload = values.pop() if isinstance(message, (Data, RunCommand)) else b""
    header = {
        "kind": type(message).__name__,
        "values": values,
        "number": envelope.number,
        "received": envelope.received,
    }
    return frames.encode(header, payload)


def decode(header: frames.Fields, payload: bytes) -> Envelope:
    """:raises frames.MessageError: if it is none of these messages."""
    try:
        kind = _KINDS[header["kind"]]
        values = [*header["values"], payload] if kind in (Data, RunCommand) else header["values"]
        return Envelope(kind(*values), int(header["number"]), int(header["received"]))
    except (KeyError, TypeError, ValueError):
        raise frames.MessageError("a message is of no known kind") from None
