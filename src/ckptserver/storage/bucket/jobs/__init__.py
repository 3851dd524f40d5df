"""The small objects that describe a job: its record, history, receipts and indexes of parts."""
