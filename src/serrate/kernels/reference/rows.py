"""Rows in fewer than 32 bits: quantized, or rounded stochastically to 16."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from serrate.kernels.request import code_bytes, scale_dtype


def encode_rows(rows: Tensor, bits: int) -> Tensor:
    """Quantize float rows to the layout that `request.row_bytes` describes."""
    rows, top = rows.float(), 2**bits - 1
    # Codes are chosen against the scale and bias as stored, which may be rounded to fp16.
    bias = rows.amin(1, keepdim=True).to(scale_dtype(bits))
    scale = ((rows.amax(1, keepdim=True) - rows.amin(1, keepdim=True)) / top).to(bias.dtype)
    scale = scale.where(scale != 0, 1.0)
    codes = ((rows - bias) / scale).round().clamp(0, top).to(torch.uint8)
    codes = pad(codes, (0, -rows.shape[1] % (8 // bits))).unflatten(1, (-1, 8 // bits))
    packed = (codes << _shifts(bits, rows.device)).sum(2, dtype=torch.uint8)
    return torch.cat([packed, torch.cat([scale, bias], 1).view(torch.uint8)], 1)


def scales_and_biases(rows: Tensor, width: int, bits: int) -> Tensor:
    """Quantized rows' scales and biases, as float32 [rows, 2]."""
    ends = rows[:, code_bytes(width, bits) :].clone(memory_format=torch.contiguous_format)
    return ends.view(scale_dtype(bits)).float()


def decode_rows(rows: Tensor, width: int, bits: int) -> Tensor:
    """Rows as float32; `bits` is 0 for rows that are floats already."""
    if not bits:
        return rows.float()
    codes = (rows[:, : code_bytes(width, bits), None] >> _shifts(bits, rows.device)) & 2**bits - 1
    scale, bias = scales_and_biases(rows, width, bits).split(1, dim=1)
    values: Tensor = codes.flatten(1)[:, :width] * scale + bias
    return values


def round_stochastically(values: Tensor, dtype: torch.dtype, rows: Tensor, seed: int) -> Tensor:
    """Pick one of each value's two neighbours in `dtype`, so that the mean error is zero."""
    nearest = values.to(dtype)
    error = values - nearest.float()
    other = nearest.nextafter((error.sign() * torch.inf).to(dtype))
    chance = error / (other.float() - nearest.float())
    return other.where(_noise(rows, values.shape[1], seed) < chance, nearest)


def _noise(rows: Tensor, width: int, seed: int) -> Tensor:
    """Uniform in [0, 1), as a function of seed, row and column alone."""
    state = (rows[:, None] * width + torch.arange(width, device=rows.device)) ^ seed
    for factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
        state = (state ^ ((state >> 32) & 0xFFFFFFFF)) * factor
    return ((state >> 40) & 0xFFFFFF).float() / 2**24


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)
