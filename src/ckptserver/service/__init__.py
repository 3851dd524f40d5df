"""Private. The decisions behind every front door, over one storage interface."""
