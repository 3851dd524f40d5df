"""Which job a call of `ckpt run` is, so that different work never shares one."""
