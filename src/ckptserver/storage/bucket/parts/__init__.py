"""The groups in which parts, and other pending uploads, wait in the bucket."""
