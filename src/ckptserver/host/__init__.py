"""Private. What this host says of itself and its users."""
