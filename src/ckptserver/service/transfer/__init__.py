"""Moving the bytes of one store or restore, with a grant and no shared state."""
