"""The front door for the protocol of Condor's original checkpoint server."""
