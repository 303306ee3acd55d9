"""Prepares users' data, and loads users' functions."""
