"""What every other folder uses. It knows nothing of models."""
