"""What operators and sensors do on a worker. They import this late, so that a DAG file parses quickly."""
