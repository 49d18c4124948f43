"""Decisions: restart, blame and membership. They do no I/O, read no clock, and give their reasons."""
