"""What histories and the metadata of checkpoints say about the runs of a job."""
