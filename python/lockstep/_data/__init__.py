"""The one path from a user's rows to the batches of a step.

Every input becomes a sequence of windows at its entry point: ``PackedLoader``, ``PackedSampler``,
``pack_step`` or ``balance``. From there ``pipeline`` takes each window through the same stages:

1. ``settings`` validates all arguments once, into ``Settings``.
2. A ``Source`` reads rows and yields each ``Window`` of them. A dataset is one window an epoch, a
   stream has many, and the rows of ``pack_step`` are one window of one step. ``rows`` reads and
   checks the rows of all three.
3. ``ModelCheck`` chooses the layout that the model trains exactly on, before anything is planned.
4. The Go planner divides the window's samples into batches, and ``plans`` reads its answer.
5. ``batches`` collates each batch and gives it its share of the step's loss.

``Progress`` owns the position in the epoch, and ``state`` is the form in which it is saved.

The words of this package:

row
    An item of the user's dataset.
sample
    The tokens that attend to each other. Usually a row is one sample, but a row that was packed
    before holds several, and a row that is split becomes several.
piece
    The part of a row that is served when the row is truncated or split.
batch
    What one rank runs through the model at once: at most ``max_tokens`` tokens.
step
    The batches of one optimizer update: ``gradient_accumulation_steps`` on every rank.
window
    The rows that are planned together.
segment
    Consecutive tokens of a sample whose prefix is shared, or which is spread across ranks.
filler
    A batch that repeats a sample only so that its rank takes part in the step. Filler adds nothing
    to the loss.
"""
