"""Turns a model on the meta device into an offloaded model. Runs once for each model."""
