"""The airflow-mpi command."""
