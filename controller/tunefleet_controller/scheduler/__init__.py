"""The scheduler: a pure state machine. Events go in, commands come out, and time is an argument."""
