"""The wrappers that users hold: `Jitted`, `Bucketed` and their base classes."""
