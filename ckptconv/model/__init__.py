"""What a tensor is for, known from its name and the config."""
