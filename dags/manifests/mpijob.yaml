# An MPIJob as one keeps it for kubectl, with its program in a ConfigMap beside it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: line-fit
data:
  fit.py: |
    import json, os
    import numpy as np
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    x = np.random.default_rng(world.rank).normal(size=1000)
    y, slope = 3 * x, 0.0
    for step in range(50):
        slope -= 0.2 * world.allreduce(np.mean((slope * x - y) * x)) / world.size
    if world.rank == 0:
        print("::result::" + json.dumps({"slope": round(slope, 3), "ranks": world.size, "run": os.getenv("RUN")}))
---
apiVersion: kubeflow.org/v1
kind: MPIJob
metadata:
  name: line-fit
spec:
  slotsPerWorker: 1
  runPolicy:
    cleanPodPolicy: Running
    ttlSecondsAfterFinished: 3600
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - name: launcher
              image: &image airflow-mpi-demo:dev
              command: [mpirun, --allow-run-as-root, python, -m, mpi4py, /app/fit.py]
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: worker
              image: *image
              volumeMounts:
                - {name: program, mountPath: /app}
          volumes:
            - name: program
              configMap: {name: line-fit}
