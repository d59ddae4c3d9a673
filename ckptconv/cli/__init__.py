"""The commands, and all printing."""

# Exit codes other than 0.
FOUND_FAULT, COULD_NOT_RUN, INTERRUPTED = 1, 2, 130
