"""A bucket's objects as files in a folder that the servers' hosts share."""
