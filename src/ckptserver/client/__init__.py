"""Private. The client library; `ckptserver` exports its public names."""
