"""The transfer and clean-up plug-ins of HTCondor."""
