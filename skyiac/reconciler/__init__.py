"""Changes a stack until it matches its approval: applies resources, submits jobs, fails over and recovers.

Whatever it changes, it changes under the stack's lock and records in the ledger.
"""
