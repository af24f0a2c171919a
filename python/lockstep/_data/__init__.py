"""Turns a dataset into planned batches, and keeps the place in an epoch."""
