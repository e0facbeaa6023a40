"""The wrappers that users hold, and the driver of their calls."""
