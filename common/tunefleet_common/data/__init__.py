"""The shapes of the rows that the trainers read."""
