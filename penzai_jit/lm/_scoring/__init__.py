"""Scores continuations: which of them run together, and how they are run."""
