"""A checkpoint's bytes: packed, uploaded, fetched and cached."""
