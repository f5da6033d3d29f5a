# Kubeflow's Horovod MNIST job: airflow-mpi render dags/jobs/horovod_mnist.yaml
kind: mpi
name: tensorflow-mnist
image: docker.io/kubeflow/mpi-horovod-mnist
command: [python, /examples/tensorflow_mnist.py]
mpirun_args: -bind-to none -map-by slot -x LD_LIBRARY_PATH -x PATH -mca pml ob1 -mca btl ^openib
workers: 2
resources_per_worker: {cpu: 2, memory: 4Gi}
launcher:
  resources: {cpu: 1, memory: 2Gi}
