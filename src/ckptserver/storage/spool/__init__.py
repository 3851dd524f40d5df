"""The back end that keeps jobs on the server's own disk."""
