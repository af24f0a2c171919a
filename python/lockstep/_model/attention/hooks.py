"""Gives the batches of Lockstep's loader to Lockstep's attention, and leaves other calls alone."""

from typing import Any

from torch import nn
from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, quick to import

from lockstep._model.attention.layer import mask_for
from lockstep._model.attention.masks import PackedRow
from lockstep._model.check.conditions import is_checking
from lockstep._model.info import ModelInfo, is_pretrained
from lockstep._model.samples import Samples
from lockstep._model.segments import SEGMENT_KEYS, Segments, segments_in
from lockstep._upstream.transformers import eager_sources


class AttentionHooks:
    """The hooks on a model. They are methods, so that a copy of the model has its own.

    Attributes:
        takes_samples: Whether batches of whole samples get Lockstep's attention.
        takes_segments: Whether the model is known to be exact on shared or cut samples.
        was_used: Whether any layer has run Lockstep's attention.
    """

    def __init__(self, model: ModelInfo) -> None:
        self._config, self._eager_sources = model.config, eager_sources(model.core)
        self.takes_samples = self.takes_segments = self.was_used = False

    @classmethod
    def of(cls, model: ModelInfo) -> "AttentionHooks":
        """Return the model's hooks, installing them on each module that a loop might call."""
        hooks: AttentionHooks = vars(model.core).get("_lockstep_attention") or cls(model)
        for module in model.module.modules():
            is_backbone = is_pretrained(module) and vars(module).get("config") is model.config
            is_called = is_backbone or module is model.module or module is model.core
            if is_called and "_lockstep_attention" not in vars(module):
                vars(module)["_lockstep_attention"] = hooks
                # First of all hooks, since the one that weighs the loss takes loss_share away.
                module.register_forward_pre_hook(hooks._before, with_kwargs=True, prepend=True)
        return hooks

    def _before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """torch.compile traces this, so that it costs an ordinary call no graph break."""
        if "loss_share" in kwargs or segments_in(kwargs) is not None:
            return args, self._with_layout(args, kwargs)
        return None

    @_disable_dynamo
    def _with_layout(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        samples: Samples | Segments | None = segments_in(kwargs)
        if samples and self.takes_segments:
            unwanted = {*SEGMENT_KEYS, "seq_idx"}
            kwargs = {name: value for name, value in kwargs.items() if name not in unwanted}
        elif self.takes_samples and _is_packed(kwargs):
            samples = Samples(kwargs["cu_seq_lens_q"], kwargs["max_length_q"])
        else:
            return kwargs
        row = PackedRow(
            samples, self._config._attn_implementation or "eager", on_use=self._note_use
        )
        given = *args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        tokens = next(each for each in given if each is not None)
        # A user's loss may have cut the batch. On a GPU, a kernel would then end the process.
        if is_checking() and isinstance(samples, Samples) and samples.bounds[-1] != tokens.shape[1]:
            raise ValueError("the batch's tokens do not end where its cu_seq_lens_q does")
        return {**kwargs, "attention_mask": mask_for(row, tokens, self._eager_sources)}

    def _note_use(self) -> None:
        self.was_used = True


def _is_packed(kwargs: dict[str, Any]) -> bool:
    return (
        kwargs.get("cu_seq_lens_q") is not None
        and kwargs.get("max_length_q") is not None
        and kwargs.get("attention_mask") is None
        and kwargs.get("use_cache") is False
        and not kwargs.get("output_attentions")
    )
