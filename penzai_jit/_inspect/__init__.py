"""Tools that look at a call and change no variable."""
