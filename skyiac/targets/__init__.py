"""The places where tasks run. Each has a folder, and no code outside that folder names it.

`api` is what a target is written against, and `registry` loads targets on demand. `vm`, `hosts` and `log_stores` hold
what several targets share. docs/targets.md says how to write one.
"""
