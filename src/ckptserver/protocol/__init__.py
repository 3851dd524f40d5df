"""Private. Frames, messages and proofs of identity: no sockets, files or clocks."""
