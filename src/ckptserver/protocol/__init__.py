"""Private. Frames, requests and proofs of identity, for both sides: no I/O and no clocks."""
