"""The commands that control access and transfers: `token`, `transfers` and `cancel`."""
