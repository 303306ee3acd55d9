"""Loads, shares and exports models."""
