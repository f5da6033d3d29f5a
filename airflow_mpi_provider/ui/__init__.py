"""The pages in Airflow's UI. They read what tasks left in XCom, and never reach a cluster."""
