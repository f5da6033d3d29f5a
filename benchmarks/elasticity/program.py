"""Trains with DDP at any size, saves a checkpoint at each step, and notes when each step ended.

A pause stands for a GPU's time, so that no rank lacks a core.
"""

import os
import time
from datetime import timedelta
from pathlib import Path

STARTED = time.time()
FOLDER = Path("/shared")
CHECKPOINT = FOLDER / "checkpoint.pt"
RANK = int(os.environ["RANK"])
RANKS = int(os.environ["WORLD_SIZE"])
TIMEOUT = timedelta(seconds=int(os.environ.get("TIMEOUT", "1800")))
"""A peer notices a lost node only when a collective has waited this long."""


def mark(what: str) -> None:
    with (FOLDER / "marks").open("a") as file:
        file.write(f"{what} {time.time()} {STARTED} {RANKS}\n")


def train() -> None:
    # The import is part of the time that a restart takes, so it comes after the start is noted.
    import torch

    torch.set_num_threads(1)
    model = torch.nn.Linear(64, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    step = 0
    if CHECKPOINT.exists():
        saved = torch.load(CHECKPOINT)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]

    # Ranks start at different times, so the short timeout applies only once they have met.
    torch.distributed.init_process_group("gloo")
    group = torch.distributed.new_group(timeout=TIMEOUT)
    parallel_model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    while True:
        time.sleep(0.2)
        rows = torch.randn(32, 64)
        loss = torch.nn.functional.mse_loss(parallel_model(rows), rows.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if RANK == 0:
            draft = CHECKPOINT.with_suffix(".new")
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, draft
            )
            draft.replace(CHECKPOINT)
            mark("step")
            print(f"step {step} loss {loss.item():.6f}", flush=True)


if __name__ == "__main__":
    train()
