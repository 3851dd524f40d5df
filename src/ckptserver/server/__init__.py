"""Private. Listeners, sessions, authentication and the metrics port, on trio."""
