"""Storing: finding files, and sending them or a stream."""
