"""Private. The storage interface on an S3 bucket that servers share. See docs/admin/fleet.md."""
