"""The wire of Condor's original checkpoint server, as a front door on the service."""
