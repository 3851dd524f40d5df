"""Private. The `ckptserver` command."""
