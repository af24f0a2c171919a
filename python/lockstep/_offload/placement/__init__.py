"""Decides which weight should be in which slot of the arena, and when. Moves no bytes."""
