"""Fine-tunes the head of a small network with DDP. Nothing in it knows Airflow or Kubernetes."""

import argparse
import time
from pathlib import Path

import torch
from torch import distributed, nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--checkpoint", type=Path, required=True, help="a file that outlives the pods")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--pause", type=float, default=0, help="seconds to rest after each epoch")
options = parser.parse_args()

distributed.init_process_group("gloo")
rank = distributed.get_rank()

# A seeded body stands for a pretrained one, so that the example downloads nothing.
torch.manual_seed(0)
body, head = nn.Sequential(nn.Linear(8, 64), nn.Tanh()).requires_grad_(False), nn.Linear(64, 1)
optimizer, done = torch.optim.SGD(head.parameters(), lr=0.05, momentum=0.5), 0
if options.checkpoint.exists():
    saved = torch.load(options.checkpoint)
    head.load_state_dict(saved["head"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["epoch"]
    print(f"resuming after epoch {done}")
model = nn.parallel.DistributedDataParallel(nn.Sequential(body, head))

rows = torch.randn(256, 8, generator=torch.Generator().manual_seed(1 + rank))
for epoch in range(done + 1, options.epochs + 1):
    for batch in rows.split(64):
        loss = nn.functional.mse_loss(model(batch), batch[:, :1].sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if rank == 0:
        # An eviction in mid-write must not spoil the last good checkpoint.
        partial = options.checkpoint.with_suffix(".partial")
        torch.save({"head": head.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, partial)
        partial.replace(options.checkpoint)
        print(f"epoch {epoch} loss {loss.item():.6f}")
    time.sleep(options.pause)

distributed.barrier()
distributed.destroy_process_group()
