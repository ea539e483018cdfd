"""Starts, talks to and ends processes. Nothing here imports torch but the template, once it runs."""
