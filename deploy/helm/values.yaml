# Values for Airflow's official Helm chart. docs/cluster.md has the steps around them.
airflowVersion: "3.3.1"
images:
  airflow:
    # Built from the Dockerfile beside this file.
    repository: registry.example/airflow-mpi
    tag: "1"

# Deferred tasks are supervised here.
triggerer:
  enabled: true

env:
  # Each Airflow pod logs in with its own service account, and jobs run in the namespace `training`.
  - name: AIRFLOW_CONN_KUBERNETES_DEFAULT
    value: '{"conn_type": "kubernetes", "extra": {"in_cluster": true, "namespace": "training"}}'
  - name: AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE
    value: "True"
