"""Mixtures keep their proportions, and end as datasets says."""

from collections import Counter

import pytest
from datasets import interleave_datasets
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_kinds import OTHER, WITHOUT_REPLACEMENT, small_blocks, two_components  # noqa: F401
from streams import in_memory, load, numbers_in, take

pytestmark = pytest.mark.filterwarnings("ignore:in a window of .* (filler|split)")


@pytest.mark.parametrize("passes", [1, 4])
def test_a_mixture_keeps_its_proportions_in_every_window(passes):
    """A filter after the mixture changes them just as it does in the bare stream."""
    first, second = (in_memory(range(n, n + 200), 4).repeat(None) for n in (0, OTHER))
    stream = interleave_datasets([first, second], [0.75, 0.25], seed=0).shuffle(0, buffer_size=40)
    stream = stream.filter(lambda r: (n := r["input_ids"][0] // 1000) >= OTHER or n % passes == 0)
    batches = take(load(stream, 256, window=10), 60)
    for start in range(0, 60, 20):
        numbers = numbers_in(batches[start : start + 20])
        share = sum(n >= OTHER for n in numbers) / len(numbers)
        assert share == pytest.approx(0.25 / (0.25 + 0.75 / passes), abs=0.03)


def test_a_mixture_ends_with_its_first_component_or_its_last():
    options = {"probabilities": [0.75, 0.25], "seed": 0}
    served = Counter(numbers_in(take(load(two_components(**options)))))
    assert set(served.values()) == {1}
    assert Counter(n >= OTHER for n in served) == {True: 60, False: 180}

    served = Counter(
        numbers_in(take(load(two_components(**options, stopping_strategy="all_exhausted"))))
    )
    assert [served[n] for n in range(300)] == [1] * 300
    assert Counter(served[n] for n in range(OTHER, OTHER + 60)) == {1: 20, 2: 40}


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.sampled_from([(1, 0), (0, 1), (0.5, 0.5)]), st.integers(1, 6)),
        min_size=1,
        max_size=3,
    )
)
def test_a_component_with_a_weight_of_0_waits_and_loses_nothing(stages):
    state, runs = None, []
    for weights, steps in [*stages, ((0.5, 0.5), None)]:
        options = {"probabilities": weights, "seed": 0, "stopping_strategy": WITHOUT_REPLACEMENT}
        loader = load(two_components((200, 200), **options))
        if state:
            loader.load_state_dict(state)
        runs.append(take(loader, steps))
        state = loader.state_dict()
    assert sorted(numbers_in(*runs)) == [*range(200), *range(OTHER, OTHER + 200)]


@pytest.mark.parametrize("ending", ["first_exhausted", "all_exhausted", WITHOUT_REPLACEMENT])
def test_a_mixture_ends_without_the_component_that_a_resume_gives_no_weight(ending):
    def mixture(*weights):
        return two_components((100, 200), probabilities=weights, seed=0, stopping_strategy=ending)

    first = take(loader := load(mixture(0.5, 0.5)), 2)
    again = load(mixture(1, 0))
    again.load_state_dict(loader.state_dict())
    served = sorted(numbers_in(first, take(again)))
    assert served == [*range(100), *range(OTHER, OTHER + len(served) - 100)]
    assert len(served) < 130
