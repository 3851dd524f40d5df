"""Work that no client asks for: expiry, the scrub and the offline check."""
