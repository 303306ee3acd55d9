"""What runs once on each host, beside its workers: the supervisor, the janitor and the shared memory."""
