"""Collates samples into a batch, and weighs the batch within its step."""
