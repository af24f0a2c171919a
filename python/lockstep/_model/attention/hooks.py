"""The hooks that give the batches of Lockstep's loader to Lockstep's attention."""

from typing import Any

import torch
from torch import nn

from lockstep._model.attention.layer import mask_for
from lockstep._model.attention.masks import LayoutMask, PackedRow
from lockstep._model.bounds import PACKING_KEYS, SampleBounds
from lockstep._model.call_state import install_once
from lockstep._model.check.conditions import is_checking
from lockstep._model.compiling import not_compiled
from lockstep._model.compiling.handles import give_handles
from lockstep._model.compiling.wrappers import compile_only_backbone, in_one_form
from lockstep._model.info import ModelInfo
from lockstep._model.mixers.hooks import mixers_of
from lockstep._model.positions import counting_after
from lockstep._model.segments import SEGMENT_KEYS, Segments, segments_in
from lockstep._upstream.torch.compiler import is_inside_compiled_call
from lockstep._upstream.transformers import attention_implementation, eager_sources
from lockstep._upstream.transformers_loading import is_transformers_model

# The arguments that the loss of a batch with segments gets.
_OF_SEGMENTS = "lockstep_targets", "skip_logits", "shift_labels"


class AttentionHooks:
    """Adds a ``LayoutMask`` to each call that has a batch from the loader, and to no other call.

    The hooks are methods, so a copy of the model has its own.

    Attributes:
        takes_samples: Whether packed batches of whole samples get Lockstep's attention.
        takes_segments: Whether batches with shared or split samples get it. Otherwise the model
            refuses them.
        was_used: Whether any layer has run Lockstep's attention.
    """

    def __init__(self, model: ModelInfo) -> None:
        self._config, self._eager_sources = model.config, eager_sources(model.core)
        self._backbone = model.backbone
        self.takes_samples = self.takes_segments = self.was_used = False
        self._was_checked, self._positions_after = False, model.positions_after

    @classmethod
    def of(cls, model: ModelInfo) -> "AttentionHooks":
        """Return the model's hooks, and install them on each module that a loop might call."""
        hooks: AttentionHooks = vars(model.core).get("_lockstep_attention") or cls(model)
        give_handles(model.core)
        for module in model.module.modules():
            is_backbone = (
                is_transformers_model(module) and vars(module).get("config") is model.config
            )
            is_called = is_backbone or module is model.module or module is model.core
            if is_called and "_lockstep_attention" not in vars(module):
                vars(module)["_lockstep_attention"] = hooks
                # This hook must run first, because the hook that scales the loss removes
                # loss_share from the call.
                module.register_forward_pre_hook(hooks._before, with_kwargs=True, prepend=True)
        install_once(model.backbone, hooks._before_backbone, before=True, with_kwargs=True)
        return hooks

    def _before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """torch.compile traces this hook, so it adds no graph break to an ordinary call."""
        if "loss_share" in kwargs or segments_in(kwargs) is not None:
            compile_only_backbone(module)
            return args, self._with_layout(args, kwargs)
        # Mixers and positions with an offset go wrong on a packed batch that has lost its key.
        needs_layout = bool(mixers_of(self._backbone)) or self._positions_after is not None
        if self.takes_samples and needs_layout and _may_be_packed(kwargs):
            return args, self._with_layout(args, _with_boundaries(kwargs))
        return None

    def _before_backbone(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Leave out the arguments that only some batches have, so that one graph serves all.

        A model that computes segments correctly does so without the boundaries of whole samples.
        """
        if not (self.takes_segments or is_inside_compiled_call()):
            return None
        if not isinstance(kwargs.get("attention_mask"), LayoutMask):
            return None
        unwanted = (*_OF_SEGMENTS, *PACKING_KEYS) if self.takes_segments else ()
        kept = _without(kwargs, unwanted)
        return args, in_one_form(kept) if is_inside_compiled_call() else kept

    @not_compiled
    def _with_layout(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        samples: SampleBounds | Segments | None = segments_in(kwargs)
        if samples and self.takes_segments:
            unwanted = {*SEGMENT_KEYS, "seq_idx"}
            kwargs = {name: value for name, value in kwargs.items() if name not in unwanted}
        elif self.takes_samples and _is_packed(kwargs):
            samples = SampleBounds(kwargs["cu_seq_lens_q"], kwargs["max_length_q"])
        elif self.takes_samples and mixers_of(self._backbone) and "cu_seq_lens_q" in kwargs:
            if isinstance(kwargs.get("attention_mask"), LayoutMask):
                return kwargs
            raise ValueError(
                "this model keeps packed samples apart only without a cache, a mask and attention "
                "weights\nhint: pass the batch as it is, or give the loader layout='padded'"
            )
        else:
            return kwargs
        given = *args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        tokens = next(each for each in given if each is not None)
        # A user's loss may have shortened the batch, and a GPU's kernel would then end the process.
        # Only a check tests for this, because reading the offsets waits for the GPU.
        is_checked = is_checking() and isinstance(samples, SampleBounds)
        if is_checked and kwargs["cu_seq_lens_q"][-1] != tokens.shape[1]:
            raise ValueError("the batch's tokens do not end where its cu_seq_lens_q does")
        # Skipping relies on the check of the layout, and its own check must not run a model whose
        # user has turned checks off.
        self._was_checked |= is_checking()
        implementation = attention_implementation(self._config)
        row = PackedRow(samples, implementation, on_use=self._note_use, may_skip=self._was_checked)
        kwargs = {**kwargs, "attention_mask": mask_for(row, tokens, self._eager_sources)}
        if self._positions_after is None:
            return kwargs
        return counting_after(self._positions_after, tokens, kwargs)

    def _note_use(self) -> None:
        self.was_used = True


def _may_be_packed(kwargs: dict[str, Any]) -> bool:
    """Report whether a call has the inputs of a packed batch, without reading their values."""
    positions = kwargs.get("position_ids")
    if kwargs.get("attention_mask") is not None or positions is None:
        return False
    return "cu_seq_lens_q" in kwargs or (positions.shape[:-1] == (1,) and positions.shape[-1] > 1)


@not_compiled
def _with_boundaries(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Add the samples' boundaries to a call in which the positions start again for each sample."""
    positions = kwargs["position_ids"].flatten(0, -2)[0].cpu()
    starts = (positions[1:] == 0).nonzero().flatten() + 1
    if not len(starts) and "cu_seq_lens_q" not in kwargs:
        return kwargs
    offsets = torch.tensor([0, *starts, len(positions)], dtype=torch.int32)
    found = {
        "cu_seq_lens_q": offsets,
        "max_length_q": int(offsets.diff().max()),
        "use_cache": False,
    }
    return found | {name: value for name, value in kwargs.items() if value is not None}


@not_compiled
def _without(kwargs: dict[str, Any], unwanted: tuple[str, ...]) -> dict[str, Any]:
    return {name: kwargs[name] for name in sorted(kwargs) if name not in unwanted}


def _is_packed(kwargs: dict[str, Any]) -> bool:
    """Report whether a call has a packed batch, and asks for nothing that needs a dense mask."""
    return (
        kwargs.get("cu_seq_lens_q") is not None
        and kwargs.get("max_length_q") is not None
        and kwargs.get("attention_mask") is None
        and kwargs.get("use_cache") is False
        and not kwargs.get("output_attentions")
    )
