"""Offers vLLM the weight transfer backend "lockstep". vLLM finds this through an entry point."""

import contextlib


def register() -> None:
    # An old vLLM has no backends, but must still start. Any may load its plug-ins twice.
    with contextlib.suppress(ImportError, ValueError):
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory

        WeightTransferEngineFactory.register_engine(
            "lockstep", "lockstep._weightsync.vllm.plugin", "Engine"
        )
