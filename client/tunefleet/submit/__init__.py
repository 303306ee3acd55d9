"""Reads a spec, and stages its data and functions for a fleet."""
