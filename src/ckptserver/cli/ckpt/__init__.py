"""Private. The `ckpt` command. It imports neither trio, structlog nor prometheus-client."""
