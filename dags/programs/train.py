"""Data-parallel training of a small network: each rank has its own data, and gradients are all-reduced."""

import argparse
import json
import os
import socket
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
FEATURES, HIDDEN, SAMPLES, BATCH, RATE = 8, 32, 512, 128, 0.1


def make_shard():
    """Points of this rank's own, labelled by a function that all ranks share."""
    x = np.random.default_rng([1, WORLD.rank]).normal(size=(SAMPLES, FEATURES))
    return x, np.sin(x[:, 0]) + 0.5 * x[:, 1] * x[:, 2]


def loss_and_gradient(weights, x, y):
    inner, outer = weights[:-1], weights[-1]
    x = np.column_stack([x, np.ones(len(x))])
    hidden = np.tanh(x @ inner)
    error = hidden @ outer - y
    back = np.outer(error, outer) * (1 - hidden**2)
    return np.mean(error**2), 2 * np.vstack([x.T @ back, error @ hidden]) / len(x)


def train_epoch(weights, x, y, epoch):
    # Seeded by the epoch, so that a resumed run takes the same steps as an undisturbed one.
    for batch in np.random.default_rng([2, epoch]).permutation(SAMPLES).reshape(-1, BATCH):
        _, gradient = loss_and_gradient(weights, x[batch], y[batch])
        WORLD.Allreduce(MPI.IN_PLACE, gradient)
        weights -= RATE * gradient / WORLD.size


def mean_loss(weights, x, y):
    return WORLD.allreduce(float(loss_and_gradient(weights, x, y)[0])) / WORLD.size


def load(checkpoint):
    if WORLD.rank == 0 and checkpoint.exists():
        with np.load(checkpoint) as saved:
            return int(saved["epoch"]), saved["weights"]
    return None


def save(checkpoint, epoch, weights):
    # An eviction in mid-write must not spoil the last good checkpoint.
    partial = checkpoint.with_suffix(".partial.npz")
    np.savez(partial, epoch=epoch, weights=weights)
    partial.replace(checkpoint)


def say(line):
    if WORLD.rank == 0:
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--pause", type=float, default=0, help="seconds to rest after each epoch")
    parser.add_argument("--checkpoints", type=Path, help="a folder that outlives the pods")
    options = parser.parse_args()

    hosts = WORLD.allgather(socket.gethostname())
    for rank, host in enumerate(hosts):
        say(f"Rank {rank} of {WORLD.size} runs on {host}.")
    x, y = make_shard()
    done, weights = 0, np.random.default_rng(0).normal(scale=0.3, size=(FEATURES + 2, HIDDEN))
    first_loss = mean_loss(weights, x, y)

    # The job id stays the same through restarts and retries, and is new once the task is cleared.
    checkpoint = options.checkpoints and options.checkpoints / f"{os.environ['AIRFLOW_MPI_JOB_ID']}.npz"
    if checkpoint and (saved := WORLD.bcast(load(checkpoint))):
        done, weights = saved
        say(f"Restart {os.environ['AIRFLOW_MPI_RESTART']} resumes after epoch {done}.")

    for epoch in range(done + 1, options.epochs + 1):
        train_epoch(weights, x, y, epoch)
        if checkpoint and WORLD.rank == 0:
            save(checkpoint, epoch, weights)
        say("::metric::" + json.dumps({"epoch": epoch, "loss": round(mean_loss(weights, x, y), 5)}))
        time.sleep(options.pause)

    result = {
        "first_loss": first_loss,
        "loss": mean_loss(weights, x, y),
        "hosts": hosts,
        "resumed_after": done,
    }
    say("::result::" + json.dumps(result))


if __name__ == "__main__":
    main()
