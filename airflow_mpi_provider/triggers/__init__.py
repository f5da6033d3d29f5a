"""The deferred half of operators and sensors."""
