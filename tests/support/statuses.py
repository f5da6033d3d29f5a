"""A made-up job with everything that the page can show, GPUs included, which the sandbox lacks."""

import math

from airflow_mpi_provider.agent import measures
from airflow_mpi_provider.job.stored.status import Status

BEGUN = 1_700_000_000
MARKUP = '"><img src=x onerror=alert(1)>{{ 7 * 7 }}</pre><script>alert(2)</script>'


def status(text="text", **changes):
    """It has run on 8 GPUs for 90 minutes, around one restart. ``text`` goes wherever a job has a say."""
    steps = [("Queued", 0, 0), ("Running", 600, 0), ("Disrupted", 2400, 0), ("Running", 2400, 1)]
    job = {
        "name": text,
        "namespace": text,
        "uid": "1",
        "kind": "mpi",
        "backend": "native",
        "api_version": "v1",
    }
    fields = {
        "job": job,
        "state": "Running",
        "reason": text,
        "restarts": 1,
        "started_at": BEGUN + 600,
        "updated_at": BEGUN + 6000,
        "run_seconds": 5400,
        "gpus": 8,
        "gpu_seconds": 8 * 5400,
        "result": {text: text},
        "metrics": {text: 0.5, "phase": text},
        "history": {text: [(BEGUN + 600, 2.5), (BEGUN + 1500, 1.0), (BEGUN + 4200, 0.5)]},
        "timeline": [
            {"state": state, "at": BEGUN + at, "restart": restart, "reason": text}
            for state, at, restart in steps
        ],
        "pods": [{"name": text, "role": text, "node": text, "state": text}],
        "pod_count": 100,
        "tensorboard": text,
    }
    return Status.model_validate(fields | changes)


GIB = 2**30
SLOW_RANK = 517


def measured(text=None, at=BEGUN + 6000, **changes):
    """The fields of that job as one of 1,024 ranks with a straggler. ``text`` replaces names and lines."""

    def rank(number):
        is_slow = number == SLOW_RANK
        return measures.Rank(
            rank=number,
            pod=text or f"pretrain-c658d958c1-0-worker-{number // 8}-x7k2p",
            node=text or f"h100-{number // 8:03}",
            steps=4200,
            steps_per_second=1.42,
            cpus=3.1 if is_slow else 1.05,
            memory_bytes=14 * GIB + number % 7 * GIB // 10,
            gpu_utilization=58 if is_slow else 91 - number % 4,
            gpu_memory_bytes=71 * GIB,
            waiting_share=0.02 if is_slow else 0.34,
            stack=0 if is_slow else 1,
        )

    def stack(ranks, *frames):
        return measures.Stack(text or ranks, text or frames[1], (text,) if text else frames)

    def point(number):
        slowed = 0.66 if number > 40 else 1
        wobble = 1 + math.sin(number) / 50
        speed = slowed * wobble
        return measures.Point(
            at - 90 * (59 - number),
            1080 * wobble,
            (100 + number // 4) * GIB,
            94 * speed,
            71 * GIB,
            2.15 * speed,
        )

    stacks = (
        stack("rank 517", "PIL/Image.py:912 in load", "data.py:88 in decode", "train.py:131 in main"),
        stack("ranks 0-516, 518-1023", "torch/autograd/graph.py:824 in _run", "train.py:140 in main"),
    )
    slow = rank(SLOW_RANK)
    straggler = measures.Straggler(SLOW_RANK, slow.pod, slow.node, stacks[0].line, 0.34)
    overview = measures.Overview(
        at=at,
        rank_count=1024,
        ranks=tuple(map(rank, range(1024))),
        stacks=stacks,
        stragglers=(straggler,),
        training=measures.Training(4200, 1.42, total_steps=10_000, seconds_left=4080),
        history=tuple(map(point, range(60))),
    )
    usage = measures.Usage(BEGUN, 5400, 1080 * 5400, 114 * GIB, 1000, 840, 71 * GIB)
    return {"overview": overview.summary(), "stragglers": (straggler,), "usage": usage} | changes
