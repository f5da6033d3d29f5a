"""DDP whose first rank in each pod reports what that pod's agent, the first process, has cost meanwhile."""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

_STEPS = 600


def agent_seconds() -> float:
    return sum(int(path.read_text().split()[0]) for path in Path("/proc/1/task").glob("*/schedstat")) / 1e9


def train(steps: int) -> None:
    for step in range(steps):
        time.sleep(0.1)
        loss = model(torch.randn(8)).square().mean()
        loss.backward()
        optimizer.step()
        if step % 50 == 0 and dist.get_rank() == 0:
            print(f"::metric::{json.dumps({'loss': loss.item()})}")


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
train(_STEPS // 10)
began_at = time.monotonic()
before = agent_seconds()
train(_STEPS)
if os.environ["LOCAL_RANK"] == "0":
    share = (agent_seconds() - before) / (time.monotonic() - began_at)
    resident = int(Path("/proc/1/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    name = "lead" if dist.get_rank() == 0 else "worker"
    print(f"::metric::{json.dumps({name: [share, resident]})}")
dist.barrier()
