"""Carrying out a plan: tasks, bands through kernels, and the destination."""
