"""From a task's parameters to the objects of one attempt, by way of its framework and a controller."""
