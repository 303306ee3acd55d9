"""The parts of `tunefleet selftest` that need torch. They share no code with the worker that they test."""
