"""Runs traces on other array libraries."""
