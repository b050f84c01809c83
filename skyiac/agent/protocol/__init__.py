"""The frames, messages and capabilities of every connection, and the encrypted link between head and workers."""
