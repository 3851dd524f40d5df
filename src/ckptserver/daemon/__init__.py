"""Private. The process around the service: its listeners, its front doors and systemd."""
