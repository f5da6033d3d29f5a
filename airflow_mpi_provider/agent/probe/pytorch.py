"""What PyTorch, Accelerate and Lightning show of a process, if the program has imported them.

Each look stands by itself, so a name that a version lacks costs only the fact that it would have given.
"""

from __future__ import annotations

import sys

from .steps import Steps
from .trainer import Trainer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_C10D = "torch.distributed.distributed_c10d"
_OTHER_COLLECTIVES = ("horovod.torch", "torch_xla", "mpi4py.MPI", "torchft", "hivemind")
"""With these, ranks train together without a default process group."""
_LIGHTNING_RUNS = (
    ("/trainer/trainer.py", "_run_stage"),
    ("/strategies/strategy.py", "optimizer_step"),
)
"""While Lightning works, one of these methods of a trainer or a strategy is on the stack."""
_TELLING_STEPS = 10
"""Ranks that have entered a collective for each of this many steps have trained together."""


class PyTorch:
    def __init__(self) -> None:
        self._is_hooked = False
        self._is_worker = "--multiprocessing-fork" in sys.argv
        """It may be one of a loader or a pool."""
        self.steps = Steps(self._look_at_first_step)
        self._reset()

    def _reset(self) -> None:
        self.steps.reset()
        self._trainer = Trainer()
        self.collectives: dict[str, int] = {}
        self.is_launcher = False
        self._is_inherited = False
        self._has_joined = False
        self._is_in_group = False
        self._group_rank: int | None = None
        self._group_size: int | None = None
        self._largest_group = 0
        self._backend = ""
        self._alone = ""
        self._is_lightning_alone = False
        self._most_collectives: int | None = None
        self._has_trained_in_group = False
        self._has_other_collectives = False
        self._rendezvous: tuple[int | None, int, str] | None = None

    def forget_parent(self) -> None:
        """A forked child has a copy of its parent's group, which is not its own and must not be called."""
        is_inherited = self._is_inherited or self._has_joined or _parent_was_set_up()
        self._reset()
        self._is_inherited = is_inherited
        self._is_worker = True

    @property
    def has_facts(self) -> bool:
        return bool(self._has_joined or self.steps.count or self._alone or self._rendezvous)

    def fields(self) -> dict[str, object]:
        return {
            "has_joined": self._has_joined,
            "is_in_group": self._is_in_group,
            "group_rank": self._group_rank,
            "group_size": self._group_size,
            "largest_group": self._largest_group,
            "backend": self._backend,
            "collectives": self.collectives,
            "steps": self.steps.count,
            "stepped_at": self.steps.last_at,
            "has_exact_steps": self.steps.is_exact,
            "trainer": self._trainer.fields(),
            "alone": self._alone,
            "has_other_collectives": self._has_other_collectives,
            "rendezvous": self._rendezvous,
        }

    @property
    def _is_loaded(self) -> bool:
        return not self._is_inherited and ("torch" in sys.modules or "jax" in sys.modules)

    def look_at_frames(self, frames: list[FrameType]) -> None:
        """:param frames: those of the main thread, or of the exception that has ended it."""
        self._rendezvous = None
        if self._is_loaded:
            _attempt(self._look_for_lightning, frames)
            _attempt(self._trainer.look_at_frames, frames)
            _attempt(self._look_at_launcher, frames)
            _attempt(self._look_at_rendezvous, frames)

    def look_at_trainer(self) -> None:
        _attempt(self._trainer.look)

    def look(self) -> None:
        if self._is_loaded:
            self.look_at_trainer()
            _attempt(self._count_steps)
            _attempt(self._look_at_group)
            _attempt(self._count_collectives)
            _attempt(self._look_at_past_groups)
            _attempt(self._look_at_libraries)
            _attempt(self._look_for_other_collectives)

    def _count_steps(self) -> None:
        if not self._is_hooked:
            register = _name("torch.optim.optimizer", "register_optimizer_step_post_hook")
            is_compiling = _name("torch.compiler", "is_compiling") or _name("torch._utils", "is_compiling")
            # PyTorch imports its compiler's module after its optimizers, so that name may be yet to come.
            if register and not _is_being_imported("torch"):
                self.steps.is_compiling = is_compiling or bool
                self._is_hooked = True
                register(self.steps.hook)
        self.steps.look()

    def _look_at_first_step(self) -> None:
        """A short training may be over before the thread looks again."""
        if not self._is_inherited:
            frames = frames_from(sys._getframe(1))
            _attempt(self._look_at_group)
            _attempt(self._look_for_lightning, frames)
            _attempt(self._trainer.look_at_frames, frames)

    def _look_at_group(self) -> None:
        is_initialized = _name("torch.distributed", "is_initialized")
        if not (is_initialized and is_initialized()):
            self._is_in_group = False
            return
        distributed = sys.modules["torch.distributed"]
        rank = int(distributed.get_rank())
        size = int(distributed.get_world_size())
        self._group_rank = rank
        self._group_size = size
        self._largest_group = max(self._largest_group, size)
        self._has_joined = True
        self._is_in_group = True

    def _count_collectives(self) -> None:
        self.collectives = {}
        if not self._is_in_group:
            return
        world = sys.modules["torch.distributed"].group.WORLD
        counts = {"": int(world._get_sequence_number_for_group())}
        state = _name(_C10D, "_world")
        for group, name in dict(getattr(state, "pg_names", {})).items():
            if group is not world:
                first_member = min(state.pg_group_ranks[group])
                counts[f"{name}/{first_member}"] = int(group._get_sequence_number_for_group())
        self.collectives = counts
        self._backend = str(world.name())

    def _look_at_past_groups(self) -> None:
        """A group can be made and destroyed between two looks, but it leaves these traces."""
        if _name(_C10D, "_default_pg_init_method"):
            self._has_joined = True
        ranks = _ranks_in_exception_hooks()
        if not ranks:
            return
        self._has_joined = True
        self._largest_group = max(self._largest_group, max(ranks) + 1)
        if not self._is_in_group and ranks[0] != self._group_rank:
            self._group_rank = ranks[0]
            self._group_size = None

    def _look_at_libraries(self) -> None:
        self._alone = ""
        only_helps = self._is_worker and not self.steps.count
        if only_helps or self._uses_its_group():
            return
        if _accelerate_state().get("num_processes") == 1:
            self._alone = "Accelerate"
        elif self._is_lightning_alone:
            self._alone = "Lightning"

    def _uses_its_group(self) -> bool:
        """A program may use a library on the side while it trains with the others by itself.

        Being in a group is not enough: on a CPU, Accelerate joins one even when it means to work alone.
        """
        if self.collectives:
            self._most_collectives = max(self._most_collectives or 0, sum(self.collectives.values()))
        if self._largest_group <= 1:
            return False
        if self._most_collectives is None:
            return True
        keeps_up = self._most_collectives > self.steps.count
        self._has_trained_in_group |= keeps_up and self.steps.count >= _TELLING_STEPS
        return keeps_up or self._has_trained_in_group

    def _look_for_lightning(self, frames: list[FrameType]) -> None:
        for frame in frames if not self._is_lightning_alone else ():
            path = frame.f_code.co_filename
            function = frame.f_code.co_name
            if "lightning" in path and any(function == name and end in path for end, name in _LIGHTNING_RUNS):
                owner = frame.f_locals["self"]
                strategy = getattr(owner, "strategy", owner)
                self._is_lightning_alone |= type(strategy).__name__ == "SingleDeviceStrategy"

    def _look_for_other_collectives(self) -> None:
        has_library = any(name in sys.modules for name in _OTHER_COLLECTIVES)
        has_rpc = _name("torch.distributed.rpc", "rendezvous_iterator") is not None
        has_jax = getattr(_name("jax._src.distributed", "global_state"), "client", None) is not None
        self._has_other_collectives |= has_library or has_rpc or has_jax

    def _look_at_launcher(self, frames: list[FrameType]) -> None:
        """Accelerate and other programs call torchrun's code in their own process."""
        launch = _frame_of(frames, "/torch/distributed/launcher/api.py", "launch_agent")
        if launch is None:
            return
        self.is_launcher = True
        if any(each.f_code.co_name in ("_rendezvous", "get_rendezvous_handler") for each in frames):
            config = launch.f_locals["config"]
            rank = int(config.rdzv_configs["rank"]) if config.rdzv_backend == "static" else None
            self._rendezvous = (rank, int(config.min_nodes), str(config.rdzv_endpoint).rpartition(":")[0])

    def _look_at_rendezvous(self, frames: list[FrameType]) -> None:
        joining = _frame_of(frames, "/torch/distributed/distributed_c10d.py", "init_process_group")
        if joining is None:
            return
        connecting = _frame_of(frames, "/torch/distributed/rendezvous.py", "_create_c10d_store")
        values = (connecting or joining).f_locals
        if values["world_size"] > 0:
            host = str(values["hostname"]) if connecting else ""
            self._rendezvous = (int(values["rank"]), int(values["world_size"]), host)


def frames_from(frame: FrameType | None) -> list[FrameType]:
    """The innermost comes first."""
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _attempt(look: Any, *arguments: object) -> None:
    try:
        look(*arguments)
    except Exception:
        pass


def _name(module: str, name: str) -> Any:
    """None unless it is there already. Asking a module for an attribute can make that import more."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def _is_being_imported(module: str) -> bool:
    return bool(getattr(_name(module, "__spec__"), "_initializing", False))


def _frame_of(frames: list[FrameType], path: str, function: str) -> FrameType | None:
    for frame in frames:
        if frame.f_code.co_name == function and frame.f_code.co_filename.endswith(path):
            return frame
    return None


def _accelerate_state() -> Any:
    state = getattr(_name("accelerate.state", "PartialState"), "__dict__", {}).get("_shared_state")
    return state if isinstance(state, dict) else {}


def _parent_was_set_up() -> bool:
    try:
        is_initialized = _name("torch.distributed", "is_initialized")
        has_group = bool(is_initialized and is_initialized())
        return has_group or bool(_accelerate_state() or _ranks_in_exception_hooks())
    except Exception:
        return True


def _ranks_in_exception_hooks() -> list[int]:
    """This process's rank in each default group that it has joined, the latest first.

    Each time, PyTorch wraps ``sys.excepthook`` in a function that puts ``[rank3]`` before each line.
    """
    ranks = []
    hook: Any = sys.excepthook
    while getattr(hook, "__name__", "") == "_distributed_excepthook":
        values = dict(zip(hook.__code__.co_freevars, (cell.cell_contents for cell in hook.__closure__)))
        ranks.append(int(values["excepthook_prefix"].strip("[rank]")))
        hook = values["old_hook"]
    return ranks
