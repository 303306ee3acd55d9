"""A fleet on this machine, in the background: Redis, the controller and the workers, under one daemon."""
