"""The frames and messages of every connection, and the handshake between head and workers."""
