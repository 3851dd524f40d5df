"""What `AsyncClient` needs of an event loop: blocking calls in threads that cancellation stops."""
