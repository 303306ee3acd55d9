"""Experiment trackers, fed from the recorded history."""
