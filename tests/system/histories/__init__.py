"""Random histories of one job under `ckpt run`, judged by a record that the test keeps."""
