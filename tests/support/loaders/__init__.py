"""The engines' own loaders, run on a CPU as judges of a checkpoint. `docs/engines.md` says how and how far."""
