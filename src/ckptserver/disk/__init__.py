"""Private. Fast and durable file access, shared by the spool and the client."""
