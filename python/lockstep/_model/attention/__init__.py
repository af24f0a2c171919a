"""Attention for packed batches, in the form that transformers calls.

transformers' own ``sdpa`` and ``eager`` score every pair of tokens in a packed batch and then mask
most of the pairs. Lockstep's attention scores only the pairs within a sample.

A call's layout travels in its ``attention_mask`` (``masks``), so nothing is kept on the model. Each
layer (``layer``) takes the first fast kernel that fits and has passed a test (``kernels``), or else
runs the model's own attention on one sample at a time (``by_sample``).
"""
