"""Benchmarks of a gated-delta layer's ops at Qwen3.5's shape: the delta rule, the convolution and the gated norm."""

import importlib
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from infernel.testing import peers
from infernel.testing.agreement import ROUNDINGS, Agreement, Outcome, close, row_difference
from infernel.testing.entry import Arguments, Benchmark
from infernel.testing.inputs import Inputs
from infernel.testing.ops.norm import gated_heads
from infernel.testing.ops.recurrent import Lengths, conv_batch, delta_batch
from infernel.testing.timing import Work

KEY_HEADS, HEADS, SIZE = 16, 32, 128
CHANNELS = (2 * KEY_HEADS + HEADS) * SIZE
TOKEN_BYTES, STATE_BYTES = 2 * (CHANNELS + HEADS * SIZE), 8 * HEADS * SIZE**2
PREFILLS = (1, 8192), (8, 1024)


def _layer(inputs: Inputs, lengths: Lengths) -> Arguments:
    return delta_batch(inputs, lengths, (KEY_HEADS, HEADS), (SIZE, SIZE))


def _prefill(inputs: Inputs, count: int, length: int) -> Arguments:
    """The pool holds just these sequences, in order, as the peers take their states."""
    arguments = _layer(inputs, [length] * count)
    return arguments | {"states": arguments["states"][:count], "slots": inputs.tensor(range(count))}


def _vllm_decode(query: Tensor, states: Tensor, slots: Tensor, out: Tensor, **rest: Tensor) -> Work:
    """It takes the projection of which the queries, keys and values are views."""
    decode = peers.vllm_fla("fused_recurrent").fused_recurrent_gated_delta_rule_packed_decode
    packed = query.as_strided((len(query), CHANNELS), (CHANNELS, 1))
    gates = (rest[name] for name in ("a", "b", "a_log", "dt_bias"))
    return peers.chain(partial(decode, packed, *gates, SIZE**-0.5, states, out[:, None], slots, True))


def _flashinfer_decode(query: Tensor, states: Tensor, slots: Tensor, out: Tensor, **rest: Tensor) -> Work:
    decode = importlib.import_module("flashinfer.gdn_decode").gated_delta_rule_decode_pretranspose
    k, v, a, b = (rest[name][:, None] for name in ("key", "value", "a", "b"))
    gates = rest["a_log"], a, rest["dt_bias"], b
    pool = {"initial_state": states, "initial_state_indices": slots}
    return peers.chain(partial(decode, query[:, None], k, v, None, *gates, output=out[:, None], **pool))


def _prepared(query: Tensor, key: Tensor, value: Tensor, a: Tensor, b: Tensor, **rest: Tensor) -> list[Tensor]:
    """Normalised queries and keys, values, the decay's log and beta. The peers get these untimed."""
    log_decay = -rest["a_log"].exp() * F.softplus(a.float() + rest["dt_bias"])
    units = (F.normalize(x.float(), dim=-1).to(x.dtype) for x in (query, key))
    return [x.contiguous() for x in (*units, value, log_decay, b.float().sigmoid())]


def _vllm_prefill(states: Tensor, query_starts: Tensor, **rest: Tensor) -> Work:
    index = peers.vllm_fla("index")
    return partial(
        peers.vllm_fla("chunk").chunk_gated_delta_rule,
        *(x[None] for x in _prepared(**rest)),
        initial_state=states,
        output_final_state=True,
        cu_seqlens=query_starts,
        chunk_indices=index.prepare_chunk_indices(query_starts, 64),
        chunk_offsets=index.prepare_chunk_offsets(query_starts, 64),
    )


def _flashinfer_prefill(states: Tensor, query_starts: Tensor, **rest: Tensor) -> Work:
    prefill = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
    q, k, v, log_decay, beta = _prepared(**rest)
    batch = {"initial_state": states, "output_final_state": True, "cu_seqlens": query_starts.long()}
    return partial(prefill, q=q, k=k, v=v, g=log_decay.exp(), beta=beta, **batch)


def _prefill_differences(ours: Outcome, theirs: Outcome) -> dict[str, float]:
    """By whole tokens and states. One head's output may all but cancel, and then shows only the roundings."""
    return {name: row_difference(ours[name].flatten(-2), theirs[name].flatten(-2)) for name in ("out", "states")}


def _vllm_conv(x: Tensor, weight: Tensor, states: Tensor, slots: Tensor, out: Tensor, **rest: Tensor) -> Work:
    kernels = importlib.import_module("vllm.model_executor.layers.mamba.ops.causal_conv1d")
    if (starts := rest.get("query_starts")) is None:
        return partial(kernels.causal_conv1d_update, x, states, weight, None, "silu", slots, out=out)
    tiles = importlib.import_module("vllm.v1.attention.backends.utils").compute_causal_conv1d_metadata
    names = "nums_dict", "batch_ptr", "token_chunk_offset_ptr"
    metadata = SimpleNamespace(**dict(zip(names, tiles(starts.cpu(), device=x.device), strict=True)))
    has_state = torch.ones_like(slots, dtype=torch.bool)
    return lambda: kernels.causal_conv1d_fn(x.T, weight, None, states, starts, slots, has_state, metadata=metadata).T


def _vllm_norm(x: Tensor, weight: Tensor, gate: Tensor, out: Tensor) -> Work:
    """A head is a group of a token's row, so that it reads the gate in place."""
    norm = peers.vllm_fla("layernorm_guard").layer_norm_fwd
    x, gate, out = (tensor.flatten(1) for tensor in (x, gate, out))
    return peers.chain(partial(norm, x, weight.expand(HEADS, SIZE), None, 1e-6, gate, out, SIZE, is_rms_norm=True))


BENCHMARKS = {
    "gated_delta_rule": [
        *(
            Benchmark(
                f"new: decode {count}, 16/32 heads of 128",
                partial(_layer, lengths=count),
                count * (STATE_BYTES + TOKEN_BYTES),
                peers={"vLLM": _vllm_decode, "FlashInfer": _flashinfer_decode},
                agreement=close("out", "states"),
            )
            for count in (1, 64)
        ),
        *(
            Benchmark(
                f"new: prefill {count} x {length}, 16/32 heads of 128",
                partial(_prefill, count=count, length=length),
                count * (STATE_BYTES + length * TOKEN_BYTES),
                count * length * HEADS * 6 * SIZE**2,
                peers={"vLLM": _vllm_prefill, "FlashInfer": _flashinfer_prefill},
                agreement=Agreement({"out": ROUNDINGS, "states": ROUNDINGS}, _prefill_differences),
            )
            for count, length in PREFILLS
        ),
    ],
    "causal_conv1d": [
        Benchmark(
            f"new: {case}, {CHANNELS} channels",
            partial(conv_batch, lengths=lengths, channels=CHANNELS),
            CHANNELS * (4 * tokens + 12 * count),
            peers={"vLLM": _vllm_conv},
            agreement=close("out", "states"),
        )
        for case, lengths, count, tokens in (("decode 64", 64, 64, 64), ("prefill 8 x 1024", [1024] * 8, 8, 8192))
    ],
    "rms_norm": [
        Benchmark(
            f"new: gated, {tokens} x {HEADS} heads of {SIZE}",
            partial(gated_heads, shape=(tokens, HEADS, SIZE)),
            6 * tokens * HEADS * SIZE,
            peers={"vLLM": _vllm_norm},
        )
        for tokens in (64, 8192)
    ],
}
