"""Checks, by running a model, that a layout leaves its outputs and its gradient as they were.

Two layouts never give exactly equal numbers. In a mixture of experts, a rounding error can even
flip a router's choice, and so change one token's outputs a great deal. A check therefore measures
the noise that it must allow for, judges many tokens together, and reports a fault only if the fault
shows in each of several attempts.

``conditions`` makes two runs of a model comparable, and ``compare`` judges their results.
``batches`` uses both to check the batches of a collator, which ``runner`` passes to the model.
"""
