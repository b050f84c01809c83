"""The pydantic models of task, stack and project files, and the parsers of their fields.

Start at `task`. The docstring of a field becomes its description in the JSON Schema that `skyiac schema` prints.
"""
