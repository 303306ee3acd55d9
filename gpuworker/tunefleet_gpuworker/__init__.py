"""Trains: the only package that imports torch or runs users' code. Private to tunefleet."""
