"""ChainerMN: each rank learns from its own points, and the gradients are averaged over all ranks."""

import json
import socket

import chainer
import chainermn
import numpy as np

communicator = chainermn.create_communicator("naive")
model = chainer.links.Classifier(
    chainer.Sequential(chainer.links.Linear(2, 16), chainer.functions.relu, chainer.links.Linear(16, 2))
)
optimizer = chainermn.create_multi_node_optimizer(chainer.optimizers.Adam(alpha=0.05), communicator)
optimizer.setup(model)

points = np.random.default_rng(communicator.rank).normal(size=(256, 2)).astype(np.float32)
same_sign = (points[:, 0] * points[:, 1] > 0).astype(np.int32)

losses = []
for step in range(60):
    optimizer.update(model, points, same_sign)
    losses.append(float(model.loss.array))
    if communicator.rank == 0 and step % 10 == 0:
        print("::metric::" + json.dumps({"loss": losses[-1]}))

weights = sum(float(np.abs(parameter.array).sum()) for parameter in model.params())
ranks = communicator.gather_obj((socket.gethostname(), weights))
if communicator.rank == 0:
    hosts, sums = zip(*ranks, strict=True)
    result = {"first_loss": losses[0], "loss": losses[-1], "hosts": hosts, "in_step": len(set(sums)) == 1}
    print("::result::" + json.dumps(result))
