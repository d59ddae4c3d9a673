"""All that is known of the engines that load checkpoints, and of the cards that they run on."""
