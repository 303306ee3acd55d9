"""Keeps the scheduler's records in Redis and in the store."""
