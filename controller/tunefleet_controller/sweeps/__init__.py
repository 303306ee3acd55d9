"""Accepts and steers sweeps, and keeps their results in the store."""
