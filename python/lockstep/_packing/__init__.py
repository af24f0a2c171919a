"""Turns a data set into planned batches, and keeps the place in an epoch."""
