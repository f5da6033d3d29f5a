"""A small regression model that is fine-tuned every night. Nothing here imports Airflow."""
