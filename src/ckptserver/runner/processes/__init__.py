"""The program's processes: starting them, finding them all, and ending them."""
