"""Reaching a server: connections, logging in, retries and the choice among several."""
