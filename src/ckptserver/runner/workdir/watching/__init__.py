"""Following what the program does to its folder, and taking its saves."""
