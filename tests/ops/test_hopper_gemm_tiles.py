"""Every tile of Hopper's tiled GEMM, and its gathering GEMM for experts."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from catalogue_cases import H100, assert_entry_matches, launches_of
from operands import dense_gemm

from infernel import sort_by_expert, use_backend
from infernel.moe.pair_matmul import run_pair_matmul
from infernel.runtime.backend import DryRun, overriding
from infernel.testing.catalogue import find_entry
from infernel.testing.entry import Entry
from infernel.testing.inputs import Inputs
from infernel.testing.ops import gemm
from infernel.testing.ops.moe_gemms import grouped_gemm
from infernel.testing.ops.moe_routing import random_ids

pytest.importorskip("triton")
from infernel.gemm.heuristics import Problem, WeightKind
from infernel.gemm.sm90_cost import tilings

BF16, FP16 = torch.bfloat16, torch.float16
# No side is a multiple of a tile, and the smaller tiles take many waves.
SHAPE = 397, 4304, 1456
EDITS = "fuses_parts", "reduces_in_pair", "multicasts_weight"


def tiled_cases():
    dense = partial(gemm.scaled_gemm, bias=True), dense_gemm, partial(gemm.scaled_gemm, dtype=torch.int8)
    ops = {
        "scaled_matmul": (WeightKind.DENSE, dense),
        "block_scaled_matmul": (WeightKind.BLOCK_SCALED, [partial(gemm.block_scaled_gemm, bias=True)]),
    }
    for op, (kind, formats) in ops.items():
        bits = {"x_bits": 8, "weight_bits": 8, "mma_bits": 8}
        problem = Problem(batch=1, m=1, n=65536, k=4096, kind=kind, k_major=True, **bits)
        for index, tiling in enumerate(tilings(problem, H100)):
            for split_k in 1, 3:
                make = partial(formats[(index + split_k) % len(formats)], shape=SHAPE)
                backend = overriding(op, "hopper_tiled", **vars(tiling) | {"split_k": split_k})
                name = f"{op}, {tiling.block_m} x {tiling.block_n}{', swapped' * tiling.swap_ab}, {split_k} splits"
                yield name, (find_entry(op), (BF16, FP16)[index % 2], make, backend)
        for tiling in tilings(replace(problem, m=512, n=256), H100):
            if edits := [name for name in EDITS if getattr(tiling, name)]:
                backend = overriding(op, "hopper_tiled", **vars(tiling))
                name = f"{op}, {tiling.block_m} x {tiling.block_n}, {' and '.join(edits)}"
                yield name, (find_entry(op), BF16, partial(dense_gemm, shape=SHAPE), backend)


def pair_matmul(x, weight, x_scales, order, out, activation, limit=None, weight_scales=None):
    blocks = *order, 128
    run_pair_matmul(x, weight, x_scales, weight_scales, None, out, None, *blocks, activation, None, None, limit, False)


def skewed_pairs(inputs, kind, k, activation, **options):
    """Expert 0 has many blocks and expert 1 none. Some pairs are dropped, and one block names no expert."""
    tokens, top_k, n = 2100, 3, 768
    ids = random_ids(inputs, tokens, top_k, 9)
    with use_backend(DryRun()) if ids.is_meta else nullcontext():
        order = sort_by_expert(ids.where(ids != 1, 0).where(ids != 8, -1), 9, block_size=128)
    order.block_experts[3] = -1
    rows = tokens if activation else tokens * top_k
    operands = grouped_gemm(inputs, kind, [rows] + [0] * 8, n, k, spare=0)
    del operands["offsets"]
    out = inputs.poisoned(tokens, top_k, n // (2 if activation else 1))
    blocks = [order.pairs, order.block_experts, order.offsets[-1:].clone()]
    return {"x_scales": None} | operands | {"order": blocks, "out": out, "activation": activation, **options}


PAIRS = Entry("moe", pair_matmul, gemm.TOLERANCES, [])
CASES = dict(tiled_cases()) | {
    f"pairs, {kind}, K {k}, {activation or 'plain'}": (
        PAIRS,
        dtype,
        partial(skewed_pairs, kind=kind, k=k, activation=activation, **options),
        overriding("pair_matmul", "hopper"),
    )
    for kind, dtype, k, activation, options in [
        ("float", BF16, 640, "silu", {}),
        ("float", FP16, 64, "", {}),
        ("fp8 blocks", BF16, 640, "gelu", {"limit": 1.0}),
        ("fp8 blocks", BF16, 384, "", {}),
    ]
}
every_case = pytest.mark.parametrize(("entry", "dtype", "make", "backend"), CASES.values(), ids=CASES)


@every_case
def test_plans_a_gluon_kernel(entry, dtype, make, backend):
    work = partial(entry.function, **make(Inputs("meta", dtype)))
    with use_backend(backend):
        assert launches_of(work, H100)[0].kernel.__name__.startswith("sm90_")


@pytest.mark.gpu
@every_case
def test_matches_the_float64_reference(entry, dtype, make, backend, hopper):
    assert_entry_matches(entry, make, dtype, "cuda", backend)
