"""`tunefleet doctor` and its checks. A check changes nothing on the machine."""
