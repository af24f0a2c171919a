"""Weight sync into vLLM.

In the trainer, ``servers`` leads each sync, through an ``http`` client for each server, and checks
the result by ``logprobs``. In a worker, ``plugin`` joins the trainer's session, with ``reload`` as
its loader. Only the worker's modules import vLLM.
"""

PROTOCOL = 2
"""Changes with what trainers and workers say to each other."""
