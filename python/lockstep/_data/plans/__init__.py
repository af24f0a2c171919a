"""Puts a window's samples to the Go planner, and reads its plan."""
