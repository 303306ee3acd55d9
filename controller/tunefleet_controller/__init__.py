"""Decides what trains where, and records what happened. Private to tunefleet."""
