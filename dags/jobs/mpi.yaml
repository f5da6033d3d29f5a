# airflow-mpi run dags/jobs/mpi.yaml
kind: mpi
name: train
image: airflow-mpi-demo:dev
files:
  /app/train.py: {path: ../programs/train.py}
command: [python, -m, mpi4py, /app/train.py, --epochs, "10"]
workers: 2
