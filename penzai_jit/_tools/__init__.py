"""What users call to look at a model or a call. None changes a variable."""
