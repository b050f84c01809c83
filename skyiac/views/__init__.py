"""Renders plans, reports and events as text. JSON needs no view, since every report is a record."""
