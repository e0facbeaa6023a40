"""Lets one compiled program serve inputs of many lengths, with unchanged answers."""
