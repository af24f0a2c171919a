"""Reads and checks the rows of any source."""
