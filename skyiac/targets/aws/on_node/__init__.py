"""The part of the watchdog that knows AWS. Standard library only, Python 3.8+."""
