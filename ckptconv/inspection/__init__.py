"""Describing a checkpoint, as plain data."""
