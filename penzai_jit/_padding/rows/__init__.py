"""Runs a layer on each row of a padded batch, as it runs on that row alone."""
