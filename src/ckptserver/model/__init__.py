"""Private. Jobs and their rules, records, manifests, names and errors: no I/O and no clocks."""
