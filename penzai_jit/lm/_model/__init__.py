"""A loaded model: its class, its layers, its tokens and the wrappers around it."""
