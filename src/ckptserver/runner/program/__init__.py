"""The running program: serving its saves, seeing it through an eviction, and its last store."""
