import pytest
import torch

from serrate import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    KeyedJaggedTensor,
    SerrateError,
    quantize,
)
from serrate.testing import PlainBags, PlainSequences, Workload, assert_same_output, ramp_

LOAD = Workload(2, 50, (4, 75), 16, 3, poisson=True, weighted=True)


def plain_quantized(weight, bits, stored):
    """The rows as they read back from codes of `bits`, with scale and bias kept as `stored`."""
    top = 2**bits - 1
    rows = []
    for row in weight.detach().float():
        bias = row.min().to(stored).float()
        scale = ((row.max() - row.min()) / top).to(stored).float()
        scale = scale if scale > 0 else torch.ones(())
        rows.append(((row - bias) / scale).round().clamp(0, top) * scale + bias)
    return torch.stack(rows)


@pytest.mark.parametrize("bits", [16, 8, 4, 2])
@pytest.mark.parametrize("pooled", [True, False])
def test_rows_read_back_as_code_times_scale_plus_bias(bits, pooled):
    configs = LOAD.configs(pooling="mean")
    tables = EmbeddingBagCollection(configs, True) if pooled else EmbeddingCollection(configs)
    plain = PlainBags(configs, True) if pooled else PlainSequences(configs)
    before = {key: weight.clone() for key, weight in tables.state_dict().items()}
    stored = torch.float32 if bits == 8 else torch.float16
    plain.load_state_dict(
        {k: w.half() if bits == 16 else plain_quantized(w, bits, stored) for k, w in before.items()}
    )
    small, (features,) = quantize(tables, bits), LOAD.requests(1)
    assert_same_output(small(features), plain(features))
    assert not any(parameter.requires_grad for parameter in small.parameters())
    torch.testing.assert_close(tables.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in tables.parameters())


@pytest.mark.parametrize(("bits", "size"), [(16, 8), (8, 12), (4, 6), (2, 5)])
def test_constant_rows_are_exact_and_small(bits, size):
    small = quantize(ramp_(EmbeddingBagCollection([EmbeddingBagConfig(10, 4, "a")], True)), bits)
    weights, lengths = torch.tensor([10.0, 100.0]), torch.tensor([2])
    features = KeyedJaggedTensor(["a"], torch.tensor([1, 2]), weights, lengths)
    assert small(features)["a"].tolist() == [[210] * 4]
    assert small.state_dict()["embedding_bags.a.weight"].nbytes == 10 * size


@pytest.mark.parametrize(("bits", "value"), [(16, 1e6), (4, -1e6), (8, torch.nan)])
def test_a_row_that_cannot_be_stored_is_named(bits, value):
    tables = EmbeddingBagCollection([EmbeddingBagConfig(10, 4, "a")])
    tables.embedding_bags["a"].weight.data[6, 1] = value
    with pytest.raises(SerrateError, match="row 6 of table 'a'"):
        quantize(tables, bits)


def test_floats_and_codes_of_one_shape_do_not_load_as_each_other():
    tables = EmbeddingBagCollection([EmbeddingBagConfig(3, 8, "a")])
    small = quantize(tables, 4)
    for model, other in ((tables, small), (small, tables)):
        with pytest.raises(SerrateError, match="Load floats before quantize"):
            model.load_state_dict(other.state_dict())
