"""Assertions that say where two models, or two lookups, differ."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from serrate.sparse import JaggedTensor, KeyedTensor

Weights = nn.Module | Mapping[str, Tensor]
Output = KeyedTensor | Mapping[str, JaggedTensor]

_BLOCK = 1 << 18  # elements compared at once: a table may be too large to copy


def assert_same_weights(
    actual: Weights, expected: Weights, *, rtol: float = 1e-5, atol: float = 1e-5
) -> None:
    """Compare two modules or state dicts, whatever their devices and dtypes."""
    ours, theirs = (w.state_dict() if isinstance(w, nn.Module) else w for w in (actual, expected))
    if ours.keys() != theirs.keys():
        raise AssertionError(f"only one side has {sorted(ours.keys() ^ theirs.keys())}")
    for key in ours:
        _assert_close(key, ours[key], theirs[key], rtol, atol)


def assert_same_output(
    actual: Output, expected: Output, *, rtol: float = 1e-5, atol: float = 1e-5
) -> None:
    """Compare two collections' outputs: their keys, the order of those, and their values."""
    ours, theirs = _by_key(actual), _by_key(expected)
    if list(ours) != list(theirs):
        raise AssertionError(f"the keys are {list(ours)}, not {list(theirs)}")
    assert_same_weights(ours, theirs, rtol=rtol, atol=atol)


def _by_key(output: Output) -> dict[str, Tensor]:
    if not isinstance(output, Mapping):
        return output.to_dict()
    lengths = {f"{key} lengths": jagged.lengths() for key, jagged in output.items()}
    return lengths | {key: jagged.values() for key, jagged in output.items()}


@torch.no_grad()
def _assert_close(name: str, actual: Tensor, expected: Tensor, rtol: float, atol: float) -> None:
    if actual.shape != expected.shape:
        raise AssertionError(f"{name} has shape {list(actual.shape)}, not {list(expected.shape)}")
    common = torch.promote_types(actual.dtype, expected.dtype)
    blocks = zip(actual.flatten().split(_BLOCK), expected.flatten().split(_BLOCK), strict=True)
    for number, (ours, theirs) in enumerate(blocks):
        ours, theirs = ours.to(common), theirs.to(ours.device, common)
        if torch.equal(ours, theirs):
            continue
        wrong = ~ours.isclose(theirs, rtol, atol) if common.is_floating_point else ours != theirs
        if wrong.any():
            first = int(wrong.nonzero()[0])
            place = torch.unravel_index(torch.tensor(number * _BLOCK + first), actual.shape)
            raise AssertionError(
                f"{name}{[int(index) for index in place]} is {ours[first].item():.8g},"
                f" not {theirs[first].item():.8g} (rtol {rtol:g}, atol {atol:g})"
            )
