"""Finds the tensors in safetensors files and reads their bytes. Knows nothing of models."""
