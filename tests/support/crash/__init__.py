"""Crashes, power cuts and disk faults."""
