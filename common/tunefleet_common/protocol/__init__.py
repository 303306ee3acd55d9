"""What the client, the controller and the workers tell each other."""
