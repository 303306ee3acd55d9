"""Scores from their rows, and how far apart two scores must be to count as different."""
