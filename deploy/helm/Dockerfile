# Airflow with this provider, for the official Helm chart. From the repository's root:
#   docker build -t registry.example/airflow-mpi:1 -f deploy/helm/Dockerfile .
ARG AIRFLOW_VERSION=3.3.1
FROM apache/airflow:${AIRFLOW_VERSION}

COPY --chown=airflow:0 pyproject.toml README.md LICENSE /tmp/provider/
COPY --chown=airflow:0 airflow_mpi_provider /tmp/provider/airflow_mpi_provider
# Naming Airflow's version keeps pip from changing it.
RUN pip install --no-cache-dir "apache-airflow==${AIRFLOW_VERSION}" /tmp/provider
