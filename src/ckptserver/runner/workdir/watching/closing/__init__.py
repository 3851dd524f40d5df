"""--watch-closed: telling a save that was written in place from a torn file."""
