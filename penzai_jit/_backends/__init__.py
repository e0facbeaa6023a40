"""Runs traces on other array libraries, and moves arrays between libraries."""
