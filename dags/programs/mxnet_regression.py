"""MXNet dist_sync: each worker pushes the gradient of its own points, and the servers keep the weights.

On the scheduler and the servers, importing mxnet runs that role and then ends the program.
"""

import json

import mxnet as mx
import numpy as np

store = mx.kv.create("dist_sync")
points = np.random.default_rng(store.rank).normal(size=(256, 3))
inputs, targets = mx.nd.array(points), mx.nd.array(points @ [2.0, -3.0, 0.5])

weights = mx.nd.zeros(3)
store.init("weights", weights)
store.set_optimizer(mx.optimizer.SGD(learning_rate=0.2, rescale_grad=1 / store.num_workers))

losses = []
for step in range(30):
    errors = mx.nd.dot(inputs, weights) - targets
    losses.append(float((errors**2).mean().asscalar()))
    store.push("weights", mx.nd.dot(inputs.T, errors) / len(points))
    store.pull("weights", out=weights)
    if store.rank == 0 and step % 5 == 0:
        print("::metric::" + json.dumps({"loss": losses[-1]}))

learnt = [round(float(weight), 1) for weight in weights.asnumpy()]
print(f"worker {store.rank} of {store.num_workers} has weights {learnt}")
if store.rank == 0:
    print("::result::" + json.dumps({"first_loss": losses[0], "loss": losses[-1], "weights": learnt}))
