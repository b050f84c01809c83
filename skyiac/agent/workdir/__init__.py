"""The files that jobs read and write: uploads, git checkouts, artifacts and other output."""
