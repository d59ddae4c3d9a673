"""Bytes in and out: safetensors headers, local and hub files, staged output."""
