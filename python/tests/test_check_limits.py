"""The smallest errors that a check finds, on made-up outputs whose noise is known exactly."""

import pytest
import torch

from lockstep._model.check.compare import wrong_outputs
from lockstep._model.check.conditions import Conditions
from lockstep._model.info import ModelInfo
from support import make_model


@pytest.mark.parametrize(
    ("part_of_noise", "is_systematic", "is_found"),
    [(0.2, True, False), (0.5, True, True), (2.5, False, False), (4, False, True)],
)
def test_the_limits_are_the_documented_ones(part_of_noise, is_systematic, is_found):
    conditions = Conditions(ModelInfo(make_model()), torch.device("cpu"))
    # The right outputs do not change with the seed, so the noise is the least that is assumed.
    right = torch.ones(32, 256, dtype=torch.float64)
    noise = conditions.precision / 4

    def run():
        generator = torch.Generator().manual_seed(0 if is_systematic else conditions.noise_seed)
        signs = torch.randn(right.shape, generator=generator).sign()
        return [(right + part_of_noise * noise * signs, right)]

    assert wrong_outputs(conditions, run) == [is_found]
