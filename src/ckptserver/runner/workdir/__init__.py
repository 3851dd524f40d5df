"""The program's folder: what belongs to the job, watching it, and snapshots of it."""
