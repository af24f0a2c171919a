"""Weight sync into vLLM.

In the trainer, ``servers`` leads each sync, through an ``http`` client for each server, keeps other
trainers out by ``claims``, and checks the result by ``logprobs``. In a worker, ``plugin`` joins the
trainer's session, with ``reload`` as its loader. Only the worker's modules import vLLM.
"""

PROTOCOL = 2
"""Changes with what trainers and workers say to each other."""

HELD_BY = "the server is held by "
"""Begins a worker's refusal of a second trainer. The first one's name and a semicolon follow."""

ASLEEP = "cannot be synced while its weights are asleep"
"""Is in a worker's refusal to load weights that sleep mode has unmapped."""
