"""Takes a task from the queue and reports on it. Each kind of task has a module."""
