"""What `sitecustomize` does in a Python of 3.8 or later. Nothing here lets an exception reach the program."""

from __future__ import annotations

import os
import sys

from .probe import Probe

# The launchers, by the names of their scripts and modules.
TORCHRUN = "torchrun"
ACCELERATE = "accelerate"
DEEPSPEED = "deepspeed"
_LAUNCHERS = {
    "torchrun": TORCHRUN,
    "torch.distributed.run": TORCHRUN,
    "torch.distributed.launch": TORCHRUN,
    "accelerate-launch": ACCELERATE,
    "accelerate.commands.launch": ACCELERATE,
    "deepspeed": DEEPSPEED,
    "ds": DEEPSPEED,
    "deepspeed.launcher.runner": DEEPSPEED,
    "deepspeed.launcher.launch": "DeepSpeed's launcher for one pod",
}
_ACCELERATE_COMMANDS = ("accelerate", "accelerate.commands.accelerate_cli")
_WANDB_RUN = "AIRFLOW_MPI_WANDB_RUN"
"""The id that trackers.sh has given to W&B. It is not set if the user has chosen the run."""
_CHOOSE_A_WANDB_RUN = ("WANDB_FORK_FROM", "WANDB_RESUME_FROM", "WANDB_SWEEP_ID", "WANDB_REINIT")
_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE")
"""A launcher that sets one of these also gives each rank its own RANK."""


def start_probe(folder: str) -> None:
    try:
        program = _program()
        Probe(f"{folder}/reports", program, is_launcher=bool(_launcher(program))).start()
    except Exception:
        pass


def prepare_launcher(folder: str) -> None:
    try:
        if launcher := _launcher(_program()):
            from . import launchers

            launchers.prepare(launcher, folder)
    except Exception:
        pass


def separate_wandb_runs() -> None:
    """Give each rank but the first a run of its own. A launcher's ranks do not keep its id."""
    environ = os.environ
    ours = environ.get(_WANDB_RUN)
    current = environ.get("WANDB_RUN_ID", "")
    if not ours or not (current == ours or current.startswith((f"{ours}-rank", f"{ours}-pod"))):
        return
    if any(name in environ for name in _CHOOSE_A_WANDB_RUN):
        # A script has set it since the pod started, and W&B would refuse it beside ours.
        del environ["WANDB_RUN_ID"]
        if environ.get("WANDB_RESUME") == "allow":
            del environ["WANDB_RESUME"]
    else:
        environ["WANDB_RUN_ID"] = ours + _rank_suffix()


def _rank_suffix() -> str:
    environ = os.environ
    rank = next((environ[name] for name in _RANKS if environ.get(name, "").isdecimal()), "0")
    pod = environ.get("NODE_RANK", "0")
    local_rank = environ.get("LOCAL_RANK", "0")
    # Lightning's own launcher sets LOCAL_RANK alone, and `torchrun --standalone` counts from 0 in each pod.
    counts_pods = "PET_NODE_RANK" in environ and not any(name in environ for name in _LOCAL_SIZES)
    lacks_rank = counts_pods and local_rank != "0"
    is_standalone = pod != "0" and environ.get("GROUP_WORLD_SIZE") == "1"
    if lacks_rank or is_standalone:
        return f"-pod{pod}-rank{local_rank}"
    return "" if rank == "0" else f"-rank{rank}"


def _program() -> str:
    """The name of the script or module that this Python was started with."""
    if sys.argv[0] != "-m":
        return os.path.basename(sys.argv[0])
    with open("/proc/self/cmdline", "rb") as file:
        words = file.read().split(b"\0")[:-1]
    module = os.fsdecode(words[-len(sys.argv)])
    # The name may be joined to the option, as in -mtrain.
    return module.partition("m")[2] if module.startswith("-") else module


def _launcher(program: str) -> str:
    if program in _ACCELERATE_COMMANDS and sys.argv[1:2] == ["launch"]:
        return ACCELERATE
    return _LAUNCHERS.get(program, "")
