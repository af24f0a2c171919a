"""The outcome of a model's check."""

from dataclasses import dataclass, replace

from lockstep._data.settings import Layout, Settings


@dataclass(frozen=True)
class Choice:
    """A layout of batches, and the reason for it.

    Attributes:
        whole: Why samples must stay whole, if they were to be shared or spread across ranks.
        one_sample: Whether each batch must hold only one sample.
    """

    layout: Layout
    reason: str
    whole: str | None = None
    one_sample: bool = False

    def applied_to(self, settings: Settings) -> Settings:
        settings = replace(settings, layout=self.layout)
        if self.whole:
            settings = replace(settings, share_prefixes=False, context_parallel=False)
        return replace(settings, max_samples=1) if self.one_sample else settings

    def __str__(self) -> str:
        if self.one_sample:
            return f"each batch holds one sample, since {self.reason}"
        if self.whole == self.reason:
            return f"batches are {self.layout} and samples stay whole, since {self.reason}"
        whole = f"; samples stay whole, since {self.whole}" if self.whole else ""
        return f"batches are {self.layout}, since {self.reason}{whole}"
