"""How a request for a capture reaches the recorded processes, and how answers return."""
