"""Trains with TRL's trainers on Lockstep's batches.

``sft`` is what PackedTrainer needs when it is combined with SFTTrainer. ``dpo`` and ``grpo`` are
trainers of their own, and ``step_trainer`` explains how both work. These words are used throughout:

micro-batch
    One of TRL's own padded batches. A step has ``gradient_accumulation_steps`` on each rank.
packed batch
    One of Lockstep's batches, which may hold samples of any micro-batches of the step.
scores
    The numbers that TRL's fused head returns for each label, such as its log-probability.
"""
