"""`tunefleet selftest`: trains tiny models on real fleets, and compares the results with those of plain TRL."""
