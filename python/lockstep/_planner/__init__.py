"""Finds and calls the Go binary."""
