"""What the support for the training frameworks shares. It is private."""
