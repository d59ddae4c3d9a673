"""Rules to a frozen plan, and the plan to files."""
