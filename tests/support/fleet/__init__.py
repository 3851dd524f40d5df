"""A fleet on one machine, for trying `--remote`, for its tests and for its benchmark."""
