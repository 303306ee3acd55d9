"""What the tests share: a tiny model, fleets, and plain TRL to compare with."""
