"""Linear regression by data-parallel gradient descent. The ``@task.mpi`` examples import this."""

import json

import numpy as np
from mpi4py import MPI

WORLD = MPI.COMM_WORLD


def loss(weights, rows):
    """The mean squared error. A row holds the features, then the label."""
    rows = np.asarray(rows)
    return float(np.mean((rows[:, :-1] @ weights - rows[:, -1]) ** 2))


def fit(rows, rate, epochs):
    """Every rank is given all rows, and computes the gradient of its own share."""
    rows = np.asarray(rows)
    share = rows[WORLD.rank :: WORLD.size]
    x, y = share[:, :-1], share[:, -1]
    weights = np.zeros(x.shape[1])
    for epoch in range(1, epochs + 1):
        weights -= rate * WORLD.allreduce(2 * x.T @ (x @ weights - y)) / len(rows)
        if WORLD.rank == 0:
            print("::metric::" + json.dumps({"epoch": epoch, "loss": loss(weights, rows)}))
    return weights
