"""All that touches Airflow's internals or differs between its versions."""
