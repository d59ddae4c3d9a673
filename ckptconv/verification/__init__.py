"""Checking a checkpoint, as plain data."""
