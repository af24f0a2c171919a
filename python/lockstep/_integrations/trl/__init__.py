"""TRL's trainers on Lockstep's batches.

Each trainer combines TRL's class with ``PackedStepTrainer``, and describes its loss in a subclass
of ``losses.TRLLoss``. The package ``steps`` explains the mechanism and defines its words.
``sft_support`` is what PackedTrainer needs when it is combined with SFTTrainer.
"""
