"""A run's state, and the snapshot files that hold it."""
