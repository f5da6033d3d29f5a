"""Training in which one rank may be slower. A comment marks the line that must be named for each place.

Most jobs sleep in place of the time that a GPU would take, so that eight ranks fit on two cores. The others
multiply matrices.
"""

import json
import random
import sys
import time
from types import SimpleNamespace

PACE = SimpleNamespace(**json.loads(sys.argv[1]))
_PHASES = 3
_PRODUCT_SECONDS = 0.0002
"""Roughly how long one product takes. Every rank takes the same figure, so their work is equal."""


def _factor(rank: int) -> float:
    return PACE.slowdown if rank == PACE.rank else 1.0


def main() -> None:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    dice = random.Random(PACE.seed * 100 + rank)
    square = torch.randn(192, 192)

    def seconds_of(phase: str) -> float:
        usual = PACE.step_seconds / _PHASES if phase in ("dataset", "forward", "backward") else 0
        if PACE.place == "everywhere":
            usual *= _factor(rank)
        elif PACE.place == phase:
            usual += PACE.step_seconds * (_factor(rank) - 1)
        return usual * dice.uniform(1 - PACE.jitter, 1 + PACE.jitter)

    def work(seconds: float) -> None:
        for _ in range(round(seconds / _PRODUCT_SECONDS)):
            square @ square  # place: computing

    class Rows(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return 10**6

        def __getitem__(self, index: int) -> torch.Tensor:
            spend(seconds_of("dataset"))  # place: dataset
            return torch.randn(8)

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first = torch.nn.Linear(8, 8)
            self.second = torch.nn.Linear(8, 1)

        def forward(self, rows: torch.Tensor) -> torch.Tensor:
            hidden = self.first(rows)
            spend(seconds_of("forward"))  # place: forward
            hidden.register_hook(in_backward)
            return self.second(hidden)

    def in_backward(gradient: torch.Tensor) -> None:
        spend(seconds_of("backward"))  # place: backward

    def in_optimizer(*_: object) -> None:
        spend(seconds_of("optimizer"))  # place: optimizer

    spend = work if PACE.computes else time.sleep
    layers = Model()
    optimizer = torch.optim.SGD(layers.parameters(), 0.01)
    optimizer.register_step_pre_hook(in_optimizer)
    model = torch.nn.parallel.DistributedDataParallel(layers) if PACE.library == "DDP" else layers
    for step, batch in enumerate(torch.utils.data.DataLoader(Rows())):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        for parameter in layers.parameters() if PACE.library != "DDP" else ():
            dist.all_reduce(parameter.grad)
        if PACE.library != "no optimizer":
            optimizer.step()
        spend(seconds_of("logging"))  # place: logging
        if rank == 0 and PACE.saves_every and step % PACE.saves_every == 0:
            time.sleep(PACE.save_seconds)


if __name__ == "__main__":
    main()
