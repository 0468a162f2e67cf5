"""SGLang's and vLLM's binaries, beside the ColossalAI, ixformer and SGLang calls that they can stand for."""

from functools import partial

import torch
from drop_in import stored_as

from infernel.compat import colossalai, ixformer, sgl_kernel
from infernel.testing import peers
from infernel.testing.benchmarks import attention_peers
from infernel.testing.entry import EXACT, ONE_ROUNDING
from infernel.testing.ops.attention import TOLERANCES
from recorded import Recording
from recorded.native_ops import TWO_ROUNDINGS

CACHES = ("key_cache", "value_cache")


def norm(inputs, fused):
    other = {"residual": inputs.normal(2, 256)} if fused else {"out": inputs.poisoned(2, 256)}
    return {"input": inputs.normal(2, 256), "weight": inputs.normal(256), "eps": 0.1, **other}


def sglang_norm(name, input, weight, eps, residual=None, out=None):
    getattr(peers.sglang_ops(), name)(*((out, input) if residual is None else (input, residual)), weight, eps, False)


def colossal_norm(input, weight, eps, residual=None, out=None):
    if residual is None:
        return colossalai.rms_layernorm(out, input, weight, eps)
    return colossalai.fused_add_rms_layernorm(input, residual, weight, eps)


def activation(inputs):
    return {"input": inputs.normal(2, 256)}


def sglang_activation(name, input):
    getattr(peers.sglang_ops(), name)(out := input.new_empty(2, 128), input)
    return out


def rope(inputs):
    """Small whole numbers, for which the peers' 16-bit arithmetic is exact."""
    query, key, table = (inputs.normal(*shape, std=3).round() for shape in ((4, 128), (4, 64), (16, 64)))
    return {"positions": inputs.permutation(8)[:4], "query": query, "key": key, "table": table}


def rope_recording(name, ours, library=lambda: peers.vllm()._C, neox=True, shift=0):
    def peer(positions, query, key, table):
        library().rotary_embedding(positions + shift, query, key, 64, table, neox)

    def call(positions, query, key, table):
        ours(positions, query, key, 64, table)

    return Recording(name, rope, peer, call, ("query", "key"), ONE_ROUNDING)


def batched_rope(positions, *arguments):
    ixformer.vllm_batched_rotary_embedding(positions, *arguments, False, 64, torch.full_like(positions, 5))


def phi_rope(positions, *arguments):
    ixformer.vllm_rotary_embedding_phi(positions, *arguments, torch.tensor(True, device=positions.device), 8)


def colossal_rope(positions, query, key, size, table):
    cos, sin = table.new_empty(2, len(positions), size // 2)
    colossalai.get_cos_and_sin(*table.chunk(2, 1), cos, sin, positions.int() + 1, 8, False)
    colossalai.rotary_embedding(query.view(4, -1, size), key.view(4, -1, size), cos, sin, True)


def raw_rope(positions, query, key, size, table):
    heads = query.view(4, -1, size), key.view(4, -1, size)
    sgl_kernel.ops.apply_rope_pos_ids_cos_sin_cache(*heads, *heads, table, positions, True, 0)


def transfer(inputs):
    """Keys and values of two layers, in pages of 2 slots."""
    indices = inputs.tensor([[6, 7, 2, 3], [0, 1, 4, 5]], torch.int64)
    return {"src": inputs.normal(2, 2, 8, 16), "dst": inputs.normal(2, 2, 6, 16), "indices": indices}


def transfer_recording(scope, suffix, io_backend):
    name, kinds = f"transfer_kv_{scope}_layer{suffix}", range(1 if suffix else 2)
    layer = slice(None) if scope == "all" else 1

    def ours(src, dst, indices):
        pools = [pool[kind, layer] for kind in kinds for pool in (src, dst)]
        getattr(sgl_kernel, name)(*pools, *indices, io_backend, 2, 16, *((2, 128, 96) if scope == "all" else ()))

    def peer(src, dst, indices):
        """Since 0.1.9 it counts bytes, and takes layers as lists or as tables of addresses."""
        ops = peers.sglang_ops()
        pools = [list(pool[kind]) if scope == "all" else [pool[kind, 1]] for kind in kinds for pool in (src, dst)]
        if io_backend == "direct":
            sides = ([item for layers in pools[side::2] for item in layers] for side in (0, 1))
            ops.transfer_kv_direct(*sides, *indices, 2)
        elif scope == "per":
            getattr(ops, name)(*(layers[0] for layers in pools), *indices, 32, 2, 32)
        else:
            tables = torch.tensor([[item.data_ptr() for item in layers] for layers in pools], device=src.device)
            getattr(ops, name)(*tables.view(torch.uint64).unbind(), *indices, 32, 2, 2, 32)

    return Recording(f"{name}, {io_backend}", transfer, peer, ours, ("dst",), EXACT)


def blocks(inputs):
    mapping = inputs.tensor([[0, 4], [2, 1]], torch.int64)
    return {"src": inputs.normal(5, 32), "dst": inputs.normal(5, 32), "mapping": mapping}


def vllm_swap(src, dst, mapping):
    peers.vllm()._C_cache_ops.swap_blocks(src, dst, 64, mapping.cpu())


def write(inputs, layouts):
    caches = {name: stored_as(layout, inputs.normal(3, 2, 8, 16)) for name, layout in zip(CACHES, layouts, strict=True)}
    slots = inputs.tensor([17, -1, 4], torch.int64)
    return {"key": inputs.normal(3, 2, 16), "value": inputs.normal(3, 2, 16), **caches, "slot_mapping": slots}


def vllm_write(layouts, key, value, key_cache, value_cache, slot_mapping):
    ops, one = peers.vllm()._C_cache_ops, torch.ones((), device=key.device)
    if layouts[0] == "HND":
        caches = key_cache.transpose(1, 2), value_cache.transpose(1, 2)
        return ops.reshape_and_cache_flash(key, value, *caches, slot_mapping, "auto", one, one)
    values = value_cache.transpose(2, 3).contiguous() if layouts[1] == "HND" else value_cache
    ops.reshape_and_cache(key, value, key_cache, values, slot_mapping, "auto", one, one)
    return value_cache.copy_(values.transpose(2, 3)) if layouts[1] == "HND" else None


def colossal_write(key, value, key_cache, value_cache, slot_mapping):
    """The lengths and blocks that give those slots."""
    lengths, table = slot_mapping.new_tensor([10, 3, 5]), slot_mapping.new_tensor([[1, 2], [-1, -1], [0, -1]])
    colossalai.decode_kv_cache_memcpy(key, value, key_cache, value_cache, lengths.int(), table.int())


def decode(inputs):
    return {
        "out": inputs.poisoned(2, 4, 64),
        "query": inputs.normal(2, 4, 64),
        "keys": inputs.normal(2, 1, 16, 64),
        "values": inputs.normal(2, 1, 16, 64),
        "table": inputs.tensor([[1, 0, 1], [0, 0, 0]]),
        "lengths": inputs.tensor([41, 9]),
        "slopes": inputs.normal(4, std=0.1, dtype=torch.float32),
    }


def vllm_decode(out, query, keys, values, table, lengths, slopes):
    caches, one = (stored_as("SPLIT", keys), stored_as("TRANSPOSED", values)), torch.ones((), device=out.device)
    rest = table, lengths, 16, 41, slopes, "auto", one, one, 0, 0, 0, 64, 0
    peers.vllm()._C.paged_attention_v1(out, query, *caches, 1, 0.125, *rest)


def colossal_decode(out, query, keys, values, table, lengths, slopes):
    caches = stored_as("SPLIT", keys), values
    colossalai.flash_decoding_attention(out, query, *caches, lengths, table, 16, 41, None, None, slopes, 0.125)


def ixformer_decode(function, layouts, out, query, keys, values, table, lengths, slopes):
    function(out, query, *map(stored_as, layouts, (keys, values)), 1, 0.125, table, None, lengths, 16, 41, slopes)


def windowed_flash_attention_3(out, query, keys, values, table, lengths, slopes):
    caches = (cache.transpose(1, 2).reshape(2, 16, 1, 64) for cache in (keys, values))
    attention_peers.flash_attention_3(query, *caches, table, lengths, out, window_size=[12, 0], softcap=2.0)()


def windowed_decode(out, query, keys, values, table, lengths, slopes):
    ixformer.vllm_paged_attention_ixinfer(
        out, query, keys, values, 1, 0.125, table, lengths, 16, 41, None, 2.0, True, 12
    )


RECORDINGS = [
    *(
        Recording(
            label,
            partial(norm, fused="fused" in name),
            partial(sglang_norm, name),
            ours or getattr(sgl_kernel, name),
            ("input", "residual") if "fused" in name else ("out",),
            ONE_ROUNDING,
        )
        for label, name, ours in (
            *((name, name, None) for name in ("rmsnorm", "fused_add_rmsnorm")),
            *((name, name, None) for name in ("gemma_rmsnorm", "gemma_fused_add_rmsnorm")),
            ("rms_layernorm", "rmsnorm", colossal_norm),
            ("fused_add_rms_layernorm", "fused_add_rmsnorm", colossal_norm),
        )
    ),
    *(
        Recording(label, activation, partial(sglang_activation, name), ours, ("result",), TWO_ROUNDINGS)
        for label, name, ours in (
            *(
                (name, name, getattr(sgl_kernel, name))
                for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")
            ),
            (
                "ColossalAI's silu_and_mul",
                "silu_and_mul",
                lambda input: colossalai.silu_and_mul(torch.stack(input.chunk(2, 1))),
            ),
        )
    ),
    rope_recording("SGLang's rope", sgl_kernel.apply_rope_with_cos_sin_cache_inplace, peers.sglang_ops),
    rope_recording("SGLang's raw rope", raw_rope, peers.sglang_ops, neox=False),
    rope_recording("vllm_rotary_embedding", ixformer.vllm_rotary_embedding),
    rope_recording("vllm_batched_rotary_embedding", batched_rope, neox=False, shift=5),
    rope_recording("vllm_rotary_embedding_phi", phi_rope, shift=8),
    rope_recording("ColossalAI's gather and rope", colossal_rope),
    *(
        transfer_recording(scope, suffix, io_backend)
        for scope in ("per", "all")
        for suffix in ("", "_mla")
        for io_backend in ("kernel", "direct")
    ),
    Recording("vllm_swap_blocks", blocks, vllm_swap, ixformer.vllm_swap_blocks, ("dst",), EXACT),
    *(
        Recording(ours.__name__, partial(write, layouts=layouts), partial(vllm_write, layouts), ours, CACHES, EXACT)
        for ours, layouts in (
            (ixformer.vllm_reshape_and_cache, ("HND", "HND")),
            (ixformer.vllm_reshape_and_cache_v4, ("SPLIT", "TRANSPOSED")),
            (colossal_write, ("SPLIT", "HND")),
        )
    ),
    *(
        Recording(name, decode, peer, ours, ("out",), TOLERANCES, torch.float16)
        for name, peer, ours in (
            ("flash_decoding_attention", vllm_decode, colossal_decode),
            ("v4", vllm_decode, partial(ixformer_decode, ixformer.vllm_paged_attention_v4, ("SPLIT", "TRANSPOSED"))),
            ("v5", vllm_decode, partial(ixformer_decode, ixformer.vllm_paged_attention_v5, ("HND", "HND"))),
            ("window and softcap", windowed_flash_attention_3, windowed_decode),
        )
    ),
]
