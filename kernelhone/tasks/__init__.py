"""Loads, resizes and audits tasks."""
