"""Samples of rope."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from infernel.compat._ops.cos_sin import gather_cos_sin
from infernel.compat._ops.extended import apply_rope, rope_and_write_cache
from infernel.testing.entry import BF16, EXACT, ONE_ROUNDING, Arguments, Entry, Sample, Tolerance
from infernel.testing.inputs import Inputs
from infernel.testing.ops.cache import COLOSSAL_LAYOUT, E4M3, E5M2, HND, VLLM_LAYOUT, cache_write, table_write


def rotation(
    inputs: Inputs,
    tokens: int = 13,
    heads: tuple[int, int] = (7, 3),
    size: int = 64,
    rotary_size: int | None = None,
    interleaved: bool = False,
) -> Arguments:
    query, key = inputs.normal(tokens, sum(heads), size).split(heads, 1)
    rows = max(tokens, 50)
    return {
        "query": query,
        "key": key,
        "cos_sin": inputs.normal(rows, rotary_size or size, std=0.5),
        "positions": inputs.permutation(rows)[:tokens],
        "interleaved": interleaved,
    }


def with_offsets(inputs: Inputs, **shape: Any) -> Arguments:
    """Three stacked tables."""
    arguments = rotation(inputs, **shape)
    rows, width = arguments["cos_sin"].shape
    offsets = inputs.permutation(len(arguments["query"])) % 3 * rows
    return arguments | {"cos_sin": inputs.normal(3 * rows, width, std=0.5), "offsets": offsets}


def phi_rotation(inputs: Inputs, long_offset: object = None, excess: int = 0, **shape: Any) -> Arguments:
    """The last token has the highest position, which lies `excess` past the long table's start."""
    arguments = rotation(inputs, **shape)
    rows, width = arguments["cos_sin"].shape
    arguments["positions"][-1:] = rows + excess
    given = {} if long_offset is None else {"long_offset": torch.as_tensor(long_offset).to(inputs.device)}
    return arguments | given | {"cos_sin": inputs.normal(2 * rows + 2, width, std=0.5), "long_start": rows}


def per_token_angles(inputs: Inputs, **shape: Any) -> Arguments:
    arguments = rotation(inputs, **shape)
    halves = tuple(half.contiguous() for half in arguments["cos_sin"].chunk(2, 1))
    return arguments | {"cos_sin": halves, "positions": None}


def with_key_norm(inputs: Inputs, **shape: Any) -> Arguments:
    arguments = rotation(inputs, **shape)
    return arguments | {
        name: inputs.normal(arguments["key"].shape[2], std=0.5) for name in ("norm_weight", "norm_bias")
    }


def with_qk_norm(
    inputs: Inputs, make: Callable[..., Arguments] = rotation, weight_offset: float = 0.0, **shape: Any
) -> Arguments:
    arguments = make(inputs, **shape)
    weights = {name: inputs.normal(arguments["query"].shape[2], std=0.5) for name in ("query_weight", "key_weight")}
    return arguments | weights | {"weight_offset": weight_offset}


def with_sections(
    inputs: Inputs,
    sections: Sequence[int],
    interleave: bool = False,
    rotate: Callable[..., Arguments] = rotation,
    **shape: Any,
) -> Arguments:
    """The positions are cut from a wider buffer, as an engine's are."""
    arguments = rotate(inputs, rotary_size=2 * sum(sections), **shape)
    tokens, rows = len(arguments["query"]), len(arguments["cos_sin"])
    positions = torch.stack([inputs.permutation(rows) for _ in sections])[:, :tokens]
    return arguments | {"positions": positions, "sections": tuple(sections), "interleave_sections": interleave}


def out_of_place(inputs: Inputs, make: Callable[..., Arguments] = rotation, **shape: Any) -> Arguments:
    arguments = make(inputs, **shape)
    return arguments | {f"{name}_out": inputs.poisoned(*arguments[name].shape) for name in ("query", "key")}


def _latent_slices(inputs: Inputs) -> Arguments:
    """DeepSeek's: the last 64 channels of wider heads."""
    return {
        "query": inputs.normal(5, 6, 192)[..., 128:],
        "key": inputs.normal(5, 1, 576)[..., 512:],
        "cos_sin": inputs.normal(40, 64, std=0.5, dtype=torch.float32),
        "positions": inputs.permutation(40, torch.int32)[:10:2],
        "interleaved": True,
    }


def rotated_write(
    inputs: Inputs,
    tokens: int = 21,
    heads: int = 6,
    rotary_size: int | None = None,
    interleaved: bool = False,
    **write: Any,
) -> Arguments:
    arguments = cache_write(inputs, tokens, **write)
    return rotation(inputs, tokens, (heads, 0), arguments["key"].shape[2], rotary_size, interleaved) | arguments


def qwen3_5_write(inputs: Inputs, **write: Any) -> Arguments:
    """It turns 64 channels of each head."""
    sections = {"sections": (11, 11, 10), "interleave": True, "rotate": rotated_write}
    return with_qk_norm(inputs, with_sections, 1.0, **sections, **write)


def rotated_table_write(inputs: Inputs, query_heads: int = 6, **write: Any) -> Arguments:
    arguments = table_write(inputs, **write)
    tokens, _, size = arguments["key"].shape
    return per_token_angles(inputs, tokens=tokens, heads=(query_heads, 0), size=size) | arguments


def angles_to_gather(
    inputs: Inputs, lengths: Sequence[int], prompts: bool, rows: int = 40, width: int = 36
) -> Arguments:
    tokens = 3 + (sum(lengths) if prompts else len(lengths))
    return {
        **{name: inputs.normal(rows, width) for name in ("cos_table", "sin_table")},
        **{name: inputs.poisoned(tokens, width) for name in ("cos", "sin")},
        "seq_lens": inputs.tensor(lengths),
        "prompts": prompts,
    }


ENTRIES = [
    Entry(
        "rope",
        apply_rope,
        ONE_ROUNDING,
        samples=[
            Sample("NeoX", rotation),
            Sample("NeoX, partial", partial(rotation, size=80, rotary_size=36)),
            Sample("GPT-J, partial", partial(rotation, size=120, rotary_size=22, interleaved=True)),
            Sample("GPT-J on slices of wider heads", _latent_slices),
            Sample("no key", lambda inputs: rotation(inputs) | {"key": None}),
            Sample("no tokens", partial(rotation, tokens=0)),
            Sample("offsets", partial(with_offsets, heads=(8, 4), interleaved=True), BF16),
            Sample("Phi, just short", partial(phi_rotation, size=96), BF16),
            Sample("Phi, just long", partial(phi_rotation, size=96, excess=1), BF16),
            Sample("Phi, switched on", partial(phi_rotation, size=96, long_offset=[True]), BF16),
            Sample("Phi, an offset for each token", partial(phi_rotation, size=96, long_offset=range(13)), BF16),
            Sample("per-token cos and sin", partial(per_token_angles, size=72)),
            Sample("layer norm", with_key_norm),
            Sample("layer norm, GPT-J, partial", partial(with_key_norm, size=80, rotary_size=22, interleaved=True)),
            Sample("layer norm, out of place", partial(out_of_place, make=with_key_norm, size=120, rotary_size=32)),
            Sample("out of place, partial", partial(out_of_place, size=80, rotary_size=36, interleaved=True)),
            Sample("heads of 512", partial(rotation, heads=(4, 1), size=512), BF16),
            Sample("M-RoPE", partial(with_sections, sections=(16, 24, 24), size=128), BF16),
            Sample("M-RoPE, four axes, GPT-J", partial(with_sections, sections=(3, 0, 9, 6), interleaved=True)),
            Sample("QK norm, partial", partial(with_qk_norm, size=80, rotary_size=36)),
            Sample("QK norm, GPT-J", partial(with_qk_norm, size=72, interleaved=True, weight_offset=1.0)),
        ],
    ),
    Entry(
        "rope",
        rope_and_write_cache,
        # A key that rounds the other way can land on the neighbouring fp8 code.
        {**ONE_ROUNDING, E4M3: Tolerance(2**-9, 2**-3), E5M2: Tolerance(2**-16, 2**-2)},
        samples=[
            Sample("NeoX, NHD", rotated_write),
            Sample(
                "NeoX, partial, SPLIT", partial(rotated_write, rotary_size=36, shape=(7, 8, 2, 72), layouts=VLLM_LAYOUT)
            ),
            Sample(
                "GPT-J, e4m3",
                partial(rotated_write, rotary_size=32, interleaved=True, layouts=HND, fp8=E4M3),
            ),
            Sample("per-token cos and sin, by table", partial(rotated_table_write, layouts=COLOSSAL_LAYOUT)),
            Sample("heads of 512", partial(rotated_write, heads=4, shape=(3, 8, 2, 512)), BF16),
            Sample("QK norm", partial(with_qk_norm, make=rotated_write, shape=(7, 16, 3, 128))),
            Sample("QK norm, interleaved M-RoPE, e4m3", partial(qwen3_5_write, shape=(3, 8, 2, 256), fp8=E4M3)),
        ],
    ),
    Entry(
        "rope",
        gather_cos_sin,
        EXACT,
        samples=[
            Sample("prompts", partial(angles_to_gather, lengths=[2, 0, 43, 1, *range(7)] * 4, prompts=True)),
            Sample("last tokens", partial(angles_to_gather, lengths=[5, 0, 40, 41, 1] * 5, prompts=False)),
            Sample("no sequences", partial(angles_to_gather, lengths=[], prompts=True)),
        ],
    ),
]
