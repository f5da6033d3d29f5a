"""From an Airflow connection to a back end."""
