"""The part of the watchdog that knows GCP. Standard library only, Python 3.8+."""
