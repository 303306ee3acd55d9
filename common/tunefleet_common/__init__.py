"""What the client, the controller and the workers agree on. Private to tunefleet."""
