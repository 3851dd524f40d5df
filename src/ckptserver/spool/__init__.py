"""Private. Checkpoints on a local disk: blocking, and no network."""
