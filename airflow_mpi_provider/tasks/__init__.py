"""What operators and sensors share: templating, blocking, deferring and reporting to Airflow."""
