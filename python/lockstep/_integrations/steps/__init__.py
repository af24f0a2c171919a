"""Takes a trainer's own optimizer steps, but runs the model on packed batches.

The trainer makes its micro-batches as always, and its own code computes their loss. Only the model
is replaced, by a function that returns scores which were computed on packed batches. ``step``
describes the stages. A step that cannot be packed exactly runs as ``own_batches`` describes.

These words are used throughout:

micro-batch
    One of the trainer's own padded batches. Each rank has ``gradient_accumulation_steps`` of them
    in a step.
packed batch
    One of Lockstep's batches, which may hold samples of any micro-batches of any ranks.
call
    One call that the loss of a micro-batch makes of the model or of the reference model.
scores
    The few numbers that a loss reads from a call, such as each label's log-probability.
known loss
    The loss of one of the libraries' trainers, which Lockstep knows to read only scores.
custom loss
    A loss that the user wrote.
"""
