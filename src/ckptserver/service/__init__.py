"""Private. The operations behind every front door, over one storage interface."""
