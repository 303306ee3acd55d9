"""The checks that `tunefleet doctor` runs. Each only reads."""
