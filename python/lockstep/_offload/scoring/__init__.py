"""Runs several batches through an offloaded model together, so that they share each load."""
