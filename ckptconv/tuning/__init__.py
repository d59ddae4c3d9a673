"""What trainers hand over: adapters to merge, and parameters that are still in memory."""
