"""One file per dialect: names and config to layers, and back. A dialect never touches a weight."""
