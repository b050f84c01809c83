"""Gathers what a plan needs: task files, uploads, secrets, placements and the base revision.

The decisions themselves are pure, and are in `planning`.
"""
