"""Restoring: fetching and checking blocks, and putting files into place."""
