"""Holds weights in the arena and loads them into it. Follows placements made elsewhere."""
