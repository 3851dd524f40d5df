"""Private. Names, manifests, the job's record and errors: no sockets, files or clocks."""
