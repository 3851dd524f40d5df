"""Private. The storage interface on an S3 bucket, which many servers share. See docs/fleet.md."""
