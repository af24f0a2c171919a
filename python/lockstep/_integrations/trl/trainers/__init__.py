"""The trainers that replace TRL's. They build on its fused head."""

from transformers.utils.versions import require_version

require_version("trl>=1.20", "hint: install Lockstep with its trl extra")
