"""The small objects that describe a job: its record, its history and its receipts."""
