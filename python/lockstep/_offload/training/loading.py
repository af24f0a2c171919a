"""Replaces the weights of a training state with those that ``save_pretrained`` wrote."""

from pathlib import Path
from typing import Any

from lockstep._offload.checkpoint.listing import open_checkpoint
from lockstep._offload.checkpoint.stored import StoredTensor
from lockstep._offload.install.match import match, missing_parameters_error
from lockstep._offload.training.parameter import TrainedTensor
from lockstep._offload.training.source import TrainingSource
from lockstep._offload.training.state import WEIGHTS
from lockstep._upstream.transformers_loading import convert_checkpoint


def load_weights(model: Any, source: TrainingSource, directory: Path) -> None:
    """Do what ``load_state_dict`` does for a transformers model, one layer at a time.

    The optimizer's state stays as it is. All ranks must call this function.

    Raises:
        ValueError: If the directory holds another model. The weights are then unchanged.
    """
    state, tensors = source.state, model.state_dict(keep_vars=True)

    def find() -> dict[str, StoredTensor]:
        stored = convert_checkpoint(model, open_checkpoint(directory))
        found = match(tensors, stored, directory)
        if missing := [name for name, _ in model.named_parameters() if name not in found]:
            raise missing_parameters_error(missing, [*stored.keys() - found.keys()], directory)
        return found

    source.wait_for_ranks("load_weights")
    found, by_weight = source.ranks.channel.together(find), {}
    with source.changing(), state.cache.unplanned():
        for name, stored in found.items():
            if isinstance(tensor := tensors[name], TrainedTensor):
                by_weight[tensor.weight] = stored
            else:
                tensor.copy_(stored.read(tensor.dtype))
        for layer in state.layers:
            state.apply_pending_update(layer)  # The update also changes the moments.
            state.fill(layer, {(shard, WEIGHTS): by_weight[shard.weight] for shard in layer.shards})
