"""Samples and benchmarks of rope."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel._extended import apply_rope, rope_and_write_cache
from infernel.rope.gather import gather_cos_sin
from infernel.testing import peers
from infernel.testing.entry import EXACT, ONE_ROUNDING, Arguments, Benchmark, Entry, Sample, Tolerance
from infernel.testing.inputs import Inputs
from infernel.testing.ops.cache import COLOSSAL_LAYOUT, E4M3, E5M2, LAST_TOKENS, VLLM_LAYOUT, cache_write, table_write


def _rope(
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


def _with_offsets(inputs: Inputs, **shape: Any) -> Arguments:
    """Three stacked tables."""
    arguments = _rope(inputs, **shape)
    rows, width = arguments["cos_sin"].shape
    offsets = inputs.permutation(len(arguments["query"])) % 3 * rows
    return arguments | {"cos_sin": inputs.normal(3 * rows, width, std=0.5), "offsets": offsets}


def _phi(inputs: Inputs, long_offset: object = None, excess: int = 0, **shape: Any) -> Arguments:
    """The last token has the highest position, which lies `excess` past the long table's start."""
    arguments = _rope(inputs, **shape)
    rows, width = arguments["cos_sin"].shape
    arguments["positions"][-1:] = rows + excess
    given = {} if long_offset is None else {"long_offset": torch.as_tensor(long_offset).to(inputs.device)}
    return arguments | given | {"cos_sin": inputs.normal(2 * rows + 2, width, std=0.5), "long_start": rows}


def _per_token(inputs: Inputs, **shape: Any) -> Arguments:
    arguments = _rope(inputs, **shape)
    halves = tuple(half.contiguous() for half in arguments["cos_sin"].chunk(2, 1))
    return arguments | {"cos_sin": halves, "positions": None}


def _with_norm(inputs: Inputs, **shape: Any) -> Arguments:
    arguments = _rope(inputs, **shape)
    return arguments | {
        name: inputs.normal(arguments["key"].shape[2], std=0.5) for name in ("norm_weight", "norm_bias")
    }


def _out_of_place(inputs: Inputs, make: Callable[..., Arguments] = _rope, **shape: Any) -> Arguments:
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


def _fused(
    inputs: Inputs,
    tokens: int = 21,
    heads: int = 6,
    rotary_size: int | None = None,
    interleaved: bool = False,
    **write: Any,
) -> Arguments:
    arguments = cache_write(inputs, tokens, **write)
    return _rope(inputs, tokens, (heads, 0), arguments["key"].shape[2], rotary_size, interleaved) | arguments


def _fused_by_table(inputs: Inputs, query_heads: int = 6, **write: Any) -> Arguments:
    arguments = table_write(inputs, **write)
    tokens, _, size = arguments["key"].shape
    return _per_token(inputs, tokens=tokens, heads=(query_heads, 0), size=size) | arguments


def _gather(inputs: Inputs, lengths: Sequence[int], prompts: bool, rows: int = 40, width: int = 36) -> Arguments:
    tokens = 3 + (sum(lengths) if prompts else len(lengths))
    return {
        **{name: inputs.normal(rows, width) for name in ("cos_table", "sin_table")},
        **{name: inputs.poisoned(tokens, width) for name in ("cos", "sin")},
        "seq_lens": inputs.tensor(lengths),
        "prompts": prompts,
    }


def _vllm(query: Tensor, key: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool) -> Callable[[], Any]:
    return partial(peers.vllm()._C.rotary_embedding, positions, query, key, query.shape[2], cos_sin, not interleaved)


def _sglang(query: Tensor, key: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool) -> Callable[[], Any]:
    return partial(peers.sglang().rotary_embedding, positions, query, key, query.shape[2], cos_sin, not interleaved)


def _vllm_two_calls(
    value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, **rope: Any
) -> Callable[[], Any]:
    rotate, one = _vllm(**rope), torch.ones((), device=value.device)
    write = peers.vllm()._C_cache_ops.reshape_and_cache_flash
    return lambda: (rotate(), write(rope["key"], value, key_cache, value_cache, slots, "auto", one, one))


# What a token moves: its 40 heads both ways, its row of the table, and its position.
ROPE_BYTES = 4 * 5120 + 256 + 8
FORMS: dict[str, Callable[..., Arguments]] = {
    "offsets": _with_offsets,
    "Phi, switch given": partial(_phi, long_offset=True),
    "Phi, switch computed": partial(_phi, excess=1),
    "per-token cos and sin": _per_token,
    "layer norm on the key": _with_norm,
    "out of place": _out_of_place,
}

ENTRIES = [
    Entry(
        "rope",
        apply_rope,
        ONE_ROUNDING,
        samples=[
            Sample("NeoX", _rope),
            Sample("NeoX, partial", partial(_rope, size=80, rotary_size=36)),
            Sample("GPT-J, partial", partial(_rope, size=120, rotary_size=22, interleaved=True)),
            Sample("GPT-J on slices of wider heads", _latent_slices),
            Sample("no key", lambda inputs: _rope(inputs) | {"key": None}),
            Sample("no tokens", partial(_rope, tokens=0)),
            Sample("offsets", partial(_with_offsets, heads=(8, 4), interleaved=True), [torch.bfloat16]),
            Sample("Phi, just short", partial(_phi, size=96), [torch.bfloat16]),
            Sample("Phi, just long", partial(_phi, size=96, excess=1), [torch.bfloat16]),
            Sample("Phi, switched on", partial(_phi, size=96, long_offset=[True]), [torch.bfloat16]),
            Sample("Phi, an offset for each token", partial(_phi, size=96, long_offset=range(13)), [torch.bfloat16]),
            Sample("per-token cos and sin", partial(_per_token, size=72)),
            Sample("layer norm", _with_norm),
            Sample("layer norm, GPT-J, partial", partial(_with_norm, size=80, rotary_size=22, interleaved=True)),
            Sample("layer norm, out of place", partial(_out_of_place, make=_with_norm, size=120, rotary_size=32)),
            Sample("out of place, partial", partial(_out_of_place, size=80, rotary_size=36, interleaved=True)),
        ],
        benchmarks=[
            *(
                Benchmark(
                    f"{style}, {tokens} tokens",
                    partial(_rope, tokens=tokens, heads=(32, 8), size=128, interleaved=style == "GPT-J"),
                    tokens * ROPE_BYTES,
                    peers={"vLLM": _vllm, "SGLang": _sglang},
                )
                for style in ("NeoX", "GPT-J")
                for tokens in (16, 8192)
            ),
            *(
                Benchmark(
                    f"{name}, 8192 tokens", partial(make, tokens=8192, heads=(32, 8), size=128), 8192 * ROPE_BYTES
                )
                for name, make in FORMS.items()
            ),
        ],
    ),
    Entry(
        "rope",
        rope_and_write_cache,
        # A key that rounds the other way can land on the neighbouring fp8 code.
        {**ONE_ROUNDING, E4M3: Tolerance(2**-9, 2**-3), E5M2: Tolerance(2**-16, 2**-2)},
        samples=[
            Sample("NeoX, NHD", _fused),
            Sample("NeoX, partial, SPLIT", partial(_fused, rotary_size=36, shape=(7, 8, 2, 72), layouts=VLLM_LAYOUT)),
            Sample("GPT-J, e4m3", partial(_fused, rotary_size=32, interleaved=True, layouts=("HND", "HND"), fp8=E4M3)),
            Sample("per-token cos and sin, by table", partial(_fused_by_table, layouts=COLOSSAL_LAYOUT)),
        ],
        benchmarks=[
            *(
                Benchmark(
                    f"{tokens} tokens",
                    partial(_fused, tokens=tokens, heads=32, shape=(512, 16, 8, 128), hostile=False),
                    tokens * (ROPE_BYTES + 4096),
                    peers={"vLLM, two calls": _vllm_two_calls},
                )
                for tokens in (16, 8192)
            ),
            *(
                Benchmark(
                    f"last tokens of {count} sequences, {label}",
                    partial(
                        _fused_by_table,
                        query_heads=32,
                        lengths=LAST_TOKENS[:count],
                        heads=8,
                        size=128,
                        hostile=False,
                        layouts=layouts,
                    ),
                    count * (ROPE_BYTES + 4096),
                )
                for count, label, layouts in (
                    (16, "ColossalAI layout", COLOSSAL_LAYOUT),
                    (8192, "ColossalAI layout", COLOSSAL_LAYOUT),
                    (8192, "HND", ("HND", "HND")),
                )
            ),
        ],
    ),
    Entry(
        "rope",
        gather_cos_sin,
        EXACT,
        samples=[
            Sample("prompts", partial(_gather, lengths=[2, 0, 43, 1, *range(7)] * 4, prompts=True)),
            Sample("last tokens", partial(_gather, lengths=[5, 0, 40, 41, 1] * 5, prompts=False)),
            Sample("no sequences", partial(_gather, lengths=[], prompts=True)),
        ],
        benchmarks=[
            Benchmark(
                "8 prompts of 1024 tokens",
                partial(_gather, lengths=[1024] * 8, prompts=True, rows=1024, width=64),
                9 * 1024 * 256,
            )
        ],
    ),
]
