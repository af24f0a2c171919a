"""What Lockstep knows about a model, and what it does to one: attention, loss, checks and cost.

This package and ``_pack_model`` use these words:

sample
    One sequence of tokens, which must get the outputs that it would get alone.
packed row
    A single row of a batch that holds several samples end to end, without padding.
index
    Where a token is in a packed row, or in a batch whose rows are laid end to end.
position
    Where a token is in its own sample. The model receives this number in ``position_ids``.
segment
    Consecutive tokens of one sample. A sample has several segments if it shares a prefix with
    another sample, or if it is split across ranks.
backbone, head
    The backbone turns tokens into hidden states, and the head turns those into logits or scores.
"""
