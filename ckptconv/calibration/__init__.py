"""Running a model one layer at a time: statistics, smoothing and emulated evaluation."""
