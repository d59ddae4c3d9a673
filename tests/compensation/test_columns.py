"""Rounding with error feedback, against the textbook's algorithm in float64."""

import pytest
import torch

from ckptconv.compensation import columns
from ckptconv.compensation.blocks import Seen
from ckptconv.compensation.columns import Scales, rounded_columns
from ckptconv.compensation.statistics import Sample, Statistics
from ckptconv.formats.catalog import FORMATS
from ckptconv.schemes import BF16, Block

ROWS, COLS = 48, 320
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def scheme_of(name):
    scheme = FORMATS[name].scheme_for(BF16)
    return scheme._replace(block=Block(1, 32)) if name == "int4" else scheme


@pytest.fixture
def problem():
    inputs = normal(2000, COLS, seed=0) @ (normal(COLS, COLS, seed=1) * torch.logspace(0, -1.5, COLS)[:, None])
    costs = inputs.T @ inputs
    return normal(ROWS, COLS, seed=2) * 0.02, costs / costs.diagonal().mean() + 0.01 * torch.eye(COLS)


def cost(errors, costs):
    return float(((errors.double() @ costs.double()) * errors).sum())


def textbook(weights, costs, steps):
    """GPTQ: each error moves the later columns by a row of the inverse, which then loses that column."""
    weights, inverse, codes = weights.double().clone(), costs.double().inverse(), torch.zeros_like(weights)
    for col in costs.diagonal().argsort(descending=True).tolist():
        codes[:, col] = (weights[:, col] / steps).round().clamp(-128, 127)
        weights -= torch.outer((weights[:, col] - codes[:, col] * steps) / inverse[col, col], inverse[col])
        inverse -= torch.outer(inverse[:, col], inverse[col]) / inverse[col, col]
    return codes


def test_one_pass_gives_the_textbooks_codes_and_revising_them_costs_less(problem, monkeypatch):
    weights, costs = problem
    steps = weights.abs().amax(1, keepdim=True) / 100
    wanted = textbook(weights, costs, steps[:, 0].double())
    revised, _ = rounded_columns(weights, costs, scheme_of("w8a8"), Scales(steps))
    monkeypatch.setattr(columns, "_revise", lambda *_: None)
    codes, _ = rounded_columns(weights, costs, scheme_of("w8a8"), Scales(steps))
    assert (codes == wanted).all(1).float().mean() > 0.9  # one near tie changes the rest of its row
    assert cost(weights - revised * steps, costs) < cost(weights - wanted * steps, costs)


def test_unrelated_inputs_get_the_nearest_codes_in_ragged_blocks(problem):
    weights, scales = problem[0], torch.tensor([[2e-4, 1e-4, 3e-4]]).expand(ROWS, 3)
    codes, _ = rounded_columns(weights, torch.diag(torch.rand(COLS) + 1), scheme_of("fp8-block"), Scales(scales))
    quotients = weights / scales.repeat_interleave(128, 1)[:, :COLS]
    assert torch.equal(codes, quotients.clamp(-448, 448).to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("name", ["int4", "nvfp4a16", "mxfp4", "ascend-w4a8"])
@pytest.mark.parametrize("size", [1, 1e-12])
def test_searched_scales_can_be_stored_and_beat_plain_rounding(problem, name, size, monkeypatch):
    monkeypatch.setattr(columns, "_WORKING_ELEMENTS", 10_000)
    weights, costs, scheme = problem[0] * size, problem[1], scheme_of(name)
    weights[3] = 0
    second = float(weights.abs().max() / 1792) if scheme.second_scale else 1
    second = 2 ** float(torch.tensor(second).log2().ceil())
    codes, scales = rounded_columns(weights, costs, scheme, Scales(torch.full((ROWS, 1), second), searched=True))
    stored = {"nvfp4a16": torch.float8_e4m3fn, "mxfp4": torch.float8_e8m0fnu}.get(name, torch.bfloat16)
    assert torch.equal((scales / second).to(stored).float() * second, scales) and (scales > 0).all()
    values = torch.arange(-8.0, 8) if scheme.element.is_integer else torch.cat([-FP4_VALUES, FP4_VALUES])
    assert torch.isin(codes, values).all() and not codes[3].any()
    groups = weights.view(ROWS, scales.shape[1], -1)
    steps = (groups.abs().amax(2, keepdim=True) / values.max()).clamp_min(1e-30)
    plain = values[((groups / steps)[..., None] - values).abs().argmin(-1)] * steps
    found = codes.view(groups.shape) * scales[..., None]
    assert cost((groups - found).flatten(1), costs) < 0.8 * cost((groups - plain).flatten(1), costs)


@pytest.mark.parametrize("rows", [8, 96])
@pytest.mark.parametrize("joins_a_sum", [False, True])
def test_the_aim_makes_up_for_inputs_that_have_shrunk(rows, joins_a_sum):
    weights, inputs, residual = normal(rows, 40, seed=0), normal(3000, 40, seed=1), normal(3000, rows, seed=2)
    exact = Seen(inputs, residual + inputs @ weights.T if joins_a_sum else None)
    statistics = Statistics(weights, joins_a_sum=joins_a_sum)
    statistics.add(Sample.of(exact, Seen(inputs / 1.1, residual if joins_a_sum else None), None))
    aim, costs = statistics.solved()
    gain = float((aim * weights).sum() / weights.square().sum())
    assert 1.04 < gain <= 1.1
    torch.testing.assert_close(aim, weights * gain, atol=0.01, rtol=0)
    assert torch.equal(costs, costs.T)
