"""A thread that samples its process, and writes what it sees to a file up to four times a second.

The pod's agent reads that file into a `system.probe_reports.Report`, which describes each field. The file
outlasts the process, so a rank that is killed has still said where it was.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import marshal
import os
import sys
import time

from . import PROBE_VARIABLE, valid_text
from .pytorch import PyTorch, frames_from
from .samples import Samples, short_stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_SECONDS = 0.25
_TRAINING_SECONDS = 1.0
"""Each report costs a busy rank about a millisecond, so one that is making progress writes fewer."""
_STOP_SECONDS = 1.0
_MARSHAL_VERSION = 4
_WARNS_OF_THREADS = (3, 12)
_INNER_FRAMES = 20
_OUTER_FRAMES = 20
_MAX_CHAIN = 10
_MAX_MESSAGE = 6000

# gevent replaces these in their modules.
_start_thread = _thread.start_new_thread
_allocate_lock = _thread.allocate_lock
_get_ident = _thread.get_ident
_sleep = time.sleep


class Probe:
    def __init__(self, folder: str, program: str, *, is_launcher: bool) -> None:
        wrapper, _, ancestor = os.environ[PROBE_VARIABLE].partition(" ")
        self._folder = folder
        self._wrapper = int(wrapper)
        self._ancestor = int(ancestor or 0)
        self._program = program
        self._is_launcher = is_launcher
        self._launched_as = _launched_as()
        self._pid = os.getpid()
        self._main_thread = _get_ident()
        self._started_at = time.monotonic()
        self._is_forked = False
        self._pytorch = PyTorch()
        self._samples = Samples(_thread.get_native_id())
        self._report_at = self._started_at + _SECONDS
        self._stack: object = None
        self._counts: object = None
        self._moved_at = 0.0
        self._thread: _Thread | None = None
        self._has_ended = False

    def start(self) -> None:
        os.environ[PROBE_VARIABLE] = f"{self._wrapper} {self._pid}"
        # This handler is the first, so it runs after all of the program's.
        atexit.register(self._end)
        # A fork would copy the locks that the thread holds, and Python 3.12 warns of that.
        os.register_at_fork(
            before=self._pause, after_in_parent=self._resume_later, after_in_child=self._forked
        )
        self._resume()

    def _resume(self) -> None:
        try:
            if self._thread is None and not self._has_ended:
                self._thread = _Thread(self)
        except Exception:
            pass

    def _resume_later(self) -> None:
        """Python counts the threads for its warning after this hook, so the caller must go on first."""
        caller = sys._getframe().f_back
        if caller is None or sys.version_info < _WARNS_OF_THREADS or sys.getprofile():
            self._resume()
            return
        call = caller.f_lasti

        def on_event(frame: FrameType, event: str, argument: object) -> None:
            if frame is caller or caller.f_lasti != call:
                sys.setprofile(None)
                self._resume()

        sys.setprofile(on_event)

    def _pause(self) -> None:
        thread = self._thread
        self._thread = None
        try:
            if thread:
                thread.stop()
        except Exception:
            pass

    def _forked(self) -> None:
        self._ancestor = self._pid
        self._pid = os.getpid()
        self._main_thread = _get_ident()
        self._is_forked = True
        self._is_launcher = False
        self._launched_as = None
        self._thread = None
        self._pytorch.forget_parent()
        self._samples = Samples(_thread.get_native_id())
        self._resume()

    def _end(self) -> None:
        """A thread that is inside PyTorch's C++ when Python finalizes would abort the process."""
        self._has_ended = True
        self._pause()
        self.report()

    @property
    def _may_be_rank(self) -> bool:
        return not self._is_launcher and (self._pytorch.has_facts or not self._is_forked)

    @property
    def pause(self) -> float:
        """The seconds until the thread is to call `look`."""
        return self._samples.pause if self._may_be_rank else _SECONDS

    def look(self) -> None:
        try:
            if self._may_be_rank:
                self._sample()
        except Exception:
            pass
        if time.monotonic() + self.pause / 2 >= self._report_at:
            self.report()

    def _sample(self) -> None:
        stack = short_stack(sys._current_frames()[self._main_thread])
        steps = self._pytorch.steps
        self._samples.take(stack, steps.current, is_overdue=steps.is_overdue())
        self._pytorch.look_at_trainer()

    def report(self) -> None:
        self._report_at = time.monotonic() + _SECONDS
        try:
            self._report()
        except Exception:
            pass

    def _report(self) -> None:
        if os.getpid() != self._pid:
            return  # Native code has forked, and Python was not told.
        frames = [] if self._has_ended else frames_from(sys._current_frames().get(self._main_thread))
        error = _uncaught_exception()
        pytorch = self._pytorch
        stack = _stack(frames)
        pytorch.look_at_frames(frames or _frames_of(error))
        # The calls below give up the GIL, and a frame that is held meanwhile keeps its tensors in memory.
        del frames
        pytorch.look()
        if self._is_forked and not pytorch.has_facts:
            return
        counts = (pytorch.collectives, pytorch.steps.count)
        if counts != self._counts and pytorch.steps.count:
            self._report_at = time.monotonic() + _TRAINING_SECONDS
        if (stack, counts) != (self._stack, self._counts):
            self._stack = stack
            self._counts = counts
            self._moved_at = time.monotonic()
        fields = {
            "wrapper": self._wrapper,
            "ancestor": self._ancestor,
            "program": self._program,
            "is_launcher": self._is_launcher or pytorch.is_launcher,
            "launched_as": self._launched_as,
            "folder": _folder(),
            "output": _output(),
            "started_at": self._started_at,
            "at": time.monotonic(),
            "moved_at": self._moved_at,
            "stack": stack,
            "sample_count": self._samples.count,
            "samples": self._samples.latest,
            "exception": _described(error),
            **pytorch.fields(),
        }
        # Renaming a new file over the old one would make ext4 write each to the disk.
        descriptor = os.open(f"{self._folder}/{self._pid}", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, marshal.dumps(fields, _MARSHAL_VERSION))
        finally:
            os.close(descriptor)


class _Thread:
    """It is unknown to ``threading``, and takes none of the process's signals."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._go_on = _allocate_lock()
        self._running = _allocate_lock()
        self._native_id = 0
        self._go_on.acquire()
        self._running.acquire()
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            _start_thread(self._run, ())
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        self._native_id = _thread.get_native_id()
        while not self._go_on.acquire(timeout=self._probe.pause):
            self._probe.look()
        self._running.release()

    def stop(self) -> None:
        """Returns when the kernel's thread has gone too."""
        deadline = time.monotonic() + _STOP_SECONDS
        self._go_on.release()
        self._running.acquire(timeout=_STOP_SECONDS)
        while os.path.exists(f"/proc/self/task/{self._native_id}") and time.monotonic() < deadline:
            _sleep(0.0001)


def _launched_as() -> tuple[int, int] | None:
    """The rank, and the number of ranks in this pod, that torchrun or DeepSpeed's launcher has set."""
    for marker, size in (("TORCHELASTIC_ERROR_FILE", "LOCAL_WORLD_SIZE"), ("CROSS_RANK", "LOCAL_SIZE")):
        numbers = (os.environ.get("RANK", ""), os.environ.get(size, ""))
        if marker in os.environ and all(map(str.isdecimal, numbers)):
            return int(numbers[0]), int(numbers[1])
    return None


def _folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return "/"


def _output() -> str:
    try:
        return os.readlink("/proc/self/fd/1")
    except OSError:
        return ""


def _stack(frames: list[FrameType]) -> tuple[tuple[str, int, str], ...]:
    """A deep stack loses its middle, since the user's own lines are usually at its outer end."""
    kept = frames[:_INNER_FRAMES] + frames[_INNER_FRAMES:][-_OUTER_FRAMES:]
    return tuple(
        (valid_text(each.f_code.co_filename), each.f_lineno or 0, each.f_code.co_name) for each in kept
    )


def _uncaught_exception() -> BaseException | None:
    """Python keeps it for debuggers. So does pytest for one that it has caught, which has outer frames."""
    error = getattr(sys, "last_value", None)
    traceback = getattr(sys, "last_traceback", None)
    has_outer_frames = traceback is not None and traceback.tb_frame.f_back is not None
    return error if isinstance(error, BaseException) and not has_outer_frames else None


def _frames_of(error: BaseException | None) -> list[FrameType]:
    frames = []
    traceback = error.__traceback__ if error else None
    while traceback:
        frames.append(traceback.tb_frame)
        traceback = traceback.tb_next
    return frames[::-1]


def _described(error: BaseException | None) -> tuple[str, ...]:
    """The exceptions that it was raised from or while handling, and then itself, as Python prints them."""
    chain: list[str] = []
    while error is not None and len(chain) < _MAX_CHAIN:
        kind = type(error)
        module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
        message = _message(error)
        chain.append(f"{module}{kind.__qualname__}{': ' if message else ''}{message}")
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return tuple(chain[::-1])


def _message(error: BaseException) -> str:
    try:
        text = valid_text(str(error))
    except Exception:
        return ""
    half = _MAX_MESSAGE // 2
    return text if len(text) <= _MAX_MESSAGE else f"{text[:half]}\n{text[-half:]}"
