"""Nothing is timed until the contenders are seen to do the same work."""

from collections.abc import Mapping

from torch import Tensor

from serrate.errors import SerrateError
from serrate.testing import assert_same_weights


def check_agreement(
    results: Mapping[str, Mapping[str, Tensor]], *, rtol: float, atol: float
) -> None:
    """Each contender's named tensors must be close to those of the first."""
    first, *others = results
    for name in others:
        try:
            assert_same_weights(results[name], results[first], rtol=rtol, atol=atol)
        except AssertionError as difference:
            raise disagreement(name, first, str(difference)) from None


def disagreement(contender: str, reference: str, difference: str) -> SerrateError:
    return SerrateError(f"{contender} differs from {reference}, so was not timed: {difference}.")
