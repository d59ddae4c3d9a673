"""Headers and config to layers, with the structural checks; and reading their values."""
