"""From a checkpoint and what the user asks for, to a frozen plan. Nothing here writes."""
