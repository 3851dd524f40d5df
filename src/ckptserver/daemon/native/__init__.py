"""The front door for ckptserver's own protocol. See docs/protocol.md."""
