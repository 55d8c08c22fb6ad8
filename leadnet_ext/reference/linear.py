"""Linear maps into each attribute space."""

import torch
from torch import Tensor

from . import checks
from .gemm import product


def check_weight(weight: Tensor, rows: Tensor) -> tuple[int, int]:
    """Require `[C, D, E]` for `rows` of width D, and return C and E."""
    shape = checks.tensor("weight", weight, rows)
    if len(shape) != 3 or shape[1] != rows.shape[-1]:
        raise checks.bad_shape("weight", f"[C, D, E] with D = {rows.shape[-1]}", shape)
    return shape[0], shape[2]


def map_rows(rows: Tensor, weight: Tensor) -> Tensor:
    """Map rows into each attribute space: `[..., R, D]`, `[C, D, E]` -> `[..., R, C, E]`."""
    if len(checks.tensor("rows", rows)) < 2:
        raise checks.bad_shape("rows", "[..., R, D]", rows.shape)
    check_weight(weight, rows)
    if _few(rows.numel(), weight):
        return _each_attribute(rows, weight)
    return _all_attributes(weight, rows)[0]


def map_both(query: Tensor, key: Tensor, weight: Tensor) -> list[Tensor]:
    """`map_rows` of both, with one pass over a weight that is large beside them."""
    if _few(query.numel() + key.numel(), weight):
        mapped = _each_attribute(torch.cat([query, key], -2), weight)
        return list(mapped.split_with_sizes([query.shape[-2], key.shape[-2]], -3))
    return _all_attributes(weight, query, key)


def _few(elements: int, weight: Tensor) -> bool:
    """Whether reading the rows once per attribute is cheaper than rearranging the weight."""
    if torch.compiler.is_compiling():  # a branch on sizes would pin dynamic shapes
        return False
    _, d, e = weight.shape
    side_by_side_already = weight.stride(0) == e * weight.stride(2)
    return elements < 3 * d * e and not side_by_side_already


def _each_attribute(rows: Tensor, weight: Tensor) -> Tensor:
    c, _, e = weight.shape
    mapped = product(rows.flatten(0, -2), weight)
    return mapped.transpose(0, 1).view(*rows.shape[:-1], c, e)


def _all_attributes(weight: Tensor, *all_rows: Tensor) -> list[Tensor]:
    c, _, e = weight.shape
    side_by_side = weight.transpose(0, 1).flatten(1)
    return [product(rows, side_by_side).view(*rows.shape[:-1], c, e) for rows in all_rows]
