"""One edit, tried at many sites and with many values."""
