"""Telling the user of a run that goes on for long without a checkpoint."""
