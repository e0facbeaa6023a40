"""Takes a call of a wrapper through its steps, from its arguments to its result."""
