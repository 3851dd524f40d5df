"""Private. What people type: units, addresses, settings and the files that hold them."""
