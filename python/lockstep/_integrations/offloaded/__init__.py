"""Lets the trainers take a model that was offloaded with ``train=True``.

Trainer expects to hold the weights, the gradients and the optimizer's state in memory. ``trainer``
replaces each part that would. It refuses the ``settings`` that cannot work, builds the
``optimizer``, keeps the ``accelerator`` from wrapping the model, and streams the ``checkpoints``.

How the batches of a step share each load is a matter of the steps, and is in ``steps.passes``.
"""

from lockstep._integrations.offloaded.trainer import OffloadingTrainer as OffloadingTrainer
