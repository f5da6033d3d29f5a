# Airflow with this provider, built from the checkout's root.
FROM apache/airflow:3.3.1-python3.12

COPY --chown=airflow:root . /tmp/provider
# Naming Airflow's version keeps pip from replacing it.
RUN pip install --no-cache-dir "apache-airflow==${AIRFLOW_VERSION}" /tmp/provider
