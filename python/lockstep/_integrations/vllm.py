"""Registers the weight transfer backend "lockstep". vLLM calls this through an entry point."""

import contextlib


def register() -> None:
    # An old vLLM has no such backends, and must still start: that is the ImportError. vLLM may also
    # load its plug-ins twice, and the second registration is the ValueError.
    with contextlib.suppress(ImportError, ValueError):
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory

        WeightTransferEngineFactory.register_engine(
            "lockstep", "lockstep._weightsync.vllm.worker", "Engine"
        )
