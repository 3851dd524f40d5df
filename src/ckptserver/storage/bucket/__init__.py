"""The back end that keeps jobs in an S3 bucket, which the servers of a fleet share."""
