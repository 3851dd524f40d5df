"""Private. What joins the client to other programs."""
