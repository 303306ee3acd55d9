"""One worker's processes: Celery, heartbeats, the watchdog, and the state that a whole process shares."""
