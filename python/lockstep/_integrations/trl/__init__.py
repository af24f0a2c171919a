"""TRL's trainers on Lockstep's batches. Only the modules that need TRL import it."""
