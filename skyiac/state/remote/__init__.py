"""The `Store` implementations for a state in a bucket or a database, and their locks.

Nothing here is loaded for a state in a local folder, and only the client library of the backend in use is imported.
"""
