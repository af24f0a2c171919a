"""Keeps samples apart in the modules that mix tokens without Lockstep's attention.

Such a module is a *mixer*. Convolutions, state spaces, linear attention, sparse attention with an
indexer, and attention that bypasses transformers' interface are all mixers.

``search`` finds a model's mixers by their behaviour, and ``hooks`` then runs each mixer in one of
two ways. If ``scans`` can make the mixer follow the row's segments, the mixer runs once on the
packed row. Any other mixer runs on each sample apart, so that it repeats a shared prefix:
``rectangles`` arranges the samples in a few padded batches, and ``arguments`` moves the mixer's
tensors between the packed row and those batches. ``compiled`` hides both ways from
``torch.compile``.
"""
