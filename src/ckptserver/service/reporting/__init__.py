"""What the service tells: logs, metrics, histories and the doctor's report."""
