"""Fine-tunes the last night's model on one day's rows, with DistributedDataParallel."""

import argparse
import json
from pathlib import Path

import torch
from torch import distributed, nn

from trainer.model import load_checkpoint, loss_on, new_model, read_rows, save_checkpoint

BATCH_SIZE = 64


def restore(model: nn.Module, optimizer: torch.optim.Optimizer, output: Path, previous: Path) -> int:
    """Load the state to begin with, and return how many of tonight's epochs are done."""
    # Tonight's own checkpoint comes first. There is one after a restart or a retry.
    if saved := load_checkpoint(output):
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        print(f"resuming after epoch {saved['epoch']}")
        return saved["epoch"]
    if saved := load_checkpoint(previous):
        model.load_state_dict(saved["model"])
        print("starting from the previous model")
    else:
        print("starting from a new model")
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--from", dest="previous", type=Path, required=True, help="may be empty")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--learning-rate", type=float, default=0.003)
    options = parser.parse_args()

    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    rows = read_rows(options.data / "train.json")[rank :: distributed.get_world_size()]
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=options.learning_rate, momentum=0.5)
    done = restore(model, optimizer, options.output, options.previous)
    parallel = nn.parallel.DistributedDataParallel(model)

    # Every rank must take the same number of steps.
    steps = torch.tensor(max(1, len(rows) // BATCH_SIZE))
    distributed.all_reduce(steps, distributed.ReduceOp.MIN)
    for epoch in range(done + 1, options.epochs + 1):
        for batch in rows.tensor_split(int(steps)):
            loss = loss_on(parallel, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if rank == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            save_checkpoint(options.output, state)
            print("::metric::" + json.dumps({"epoch": epoch, "loss": loss.item()}))

    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
