"""The worker: trains runs. No other package imports torch or runs users' code. Private to tunefleet."""
