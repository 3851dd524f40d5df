"""The storage interface on an S3 bucket, which many servers may share. See docs/fleet.md."""
