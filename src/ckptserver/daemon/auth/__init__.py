"""Finding out who a client is: the handshake, tokens, MUNGE and TLS."""
