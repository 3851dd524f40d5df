"""Private. The transfer and clean-up plug-ins of HTCondor, on top of the client."""
