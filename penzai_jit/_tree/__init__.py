"""Takes a model apart into a spec and leaves, and puts it together again."""
