"""Durable and direct file access, and the buffers and threads that it takes."""
