"""Private names and patches of TRL, in one file for each trainer.

SFTTrainer is tested with TRL 0.24 and 1.21. The other files need TRL 1.20 or later, and are tested
with 1.21.
"""
