"""What Lockstep knows of a model, and does to it: attention, loss, checks and cost."""
