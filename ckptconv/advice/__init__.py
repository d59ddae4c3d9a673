"""`plan`: which formats an engine loads on some cards, and the best that fits."""
