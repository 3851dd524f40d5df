"""Private. What client and daemon need of the host: users, platform, locks and timing."""
