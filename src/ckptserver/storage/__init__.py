"""Private. Where checkpoints are kept: one blocking interface, and its two back ends."""
