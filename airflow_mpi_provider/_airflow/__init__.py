"""A task's run on a worker in `tasks`, and all that differs between Airflow's versions in `compat`."""
