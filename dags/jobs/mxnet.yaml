# airflow-mpi run dags/jobs/mxnet.yaml
kind: mxnet
name: mxnet
image: airflow-mpi-frameworks:dev
files:
  /app/train.py: {path: ../programs/mxnet_regression.py}
command: [python, /app/train.py]
servers: 1
workers: 2
