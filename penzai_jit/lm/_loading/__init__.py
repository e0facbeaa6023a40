"""`lm.load` and `lm.save`, which join a checkpoint to its family."""
