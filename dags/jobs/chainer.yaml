# airflow-mpi run dags/jobs/chainer.yaml
kind: chainer
name: chainer
image: airflow-mpi-frameworks:dev
files:
  /app/train.py: {path: ../programs/chainer_classifier.py}
command: [python, -m, mpi4py, /app/train.py]
worker_sets:
  small: {replicas: 1}
  large: {replicas: 1, slots: 2}
