import torch

from serrate.kernels.untraced import untraced


def test_an_untraced_function_runs_eagerly_within_a_compiled_one():
    def compiled_with(inner):
        return torch.compile(lambda x: x + inner(), backend="eager")(torch.zeros(1))

    assert compiled_with(torch.compiler.is_compiling) == 1
    assert compiled_with(untraced(lambda: torch.compiler.is_compiling())) == 0
