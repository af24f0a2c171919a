"""The keys that the plug-in adds to axolotl's config."""

from pydantic import BaseModel


class LockstepKeys(BaseModel):
    """axolotl adds these fields to the schema of its config, and drops keys that it does not know.

    Attributes:
        lockstep_memory: The ``memory`` of ``PackedTrainer``, such as "40GiB".
    """

    lockstep_memory: str | None = None
