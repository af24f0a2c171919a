"""Makes verl's FSDP engine compute each prompt, and each earlier turn, only once.

Importing this module turns the plug-in on, and verl imports it if the environment has
``VERL_USE_EXTERNAL_MODULES=lockstep.verl``. docs/verl.md is the guide.

verl divides each mini-batch into its own micro-batches as always, and its own loss function runs on
those. Only the model runs on other batches. ``_engine`` describes the stages, in these words:

owner
    The rank to which verl gave a sample. The sample's loss is computed there.
packed batch
    The samples that one rank computes in one call of the model. They may have any owners.
round
    One packed batch of every rank.
scores
    The few numbers that a loss reads for each label: its log-probability and entropy, or a value.
"""

from lockstep._upstream import verl as _upstream


def _engine_for(stock: type, strategy: str) -> type:
    # verl imports this module in every process, but only its training workers need an engine.
    from lockstep.verl._engine import replacement_for

    return replacement_for(stock, strategy)


_upstream.require_tested_release()
_upstream.replace_engines(_engine_for)
_upstream.load_in_ray_workers(__name__)
