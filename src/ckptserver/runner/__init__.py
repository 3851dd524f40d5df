"""Private. `ckpt run`: a self-checkpointing program, carried through evictions."""
