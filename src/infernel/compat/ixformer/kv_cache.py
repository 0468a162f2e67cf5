"""Cache writes and block copies."""

from collections.abc import Sequence

import torch
from torch import Tensor

import infernel
from infernel.compat import _vllm, paged_attention
from infernel.compat._names import own_names
from infernel.compat.ixformer import _layouts
from infernel.runtime.checks import FLOATS, check_tensor, require_tensor

__all__ = [
    "ref_reshape_and_cache_flash",
    "ref_vllm_copy_blocks",
    "ref_vllm_reshape_and_cache",
    "ref_vllm_reshape_and_cache_v4",
    "ref_vllm_swap_blocks",
    "reshape_and_cache_flash",
    "vllm_cache_ops_reshape_and_cache",
    "vllm_copy_blocks",
    "vllm_reshape_and_cache",
    "vllm_reshape_and_cache_v4",
    "vllm_swap_blocks",
]


@own_names
def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
) -> None:
    """`write_cache` into HND caches, where vLLM's call of this name writes NHD. Values may be narrower than theirs."""
    fp8 = _vllm.fp8_dtype("kv_cache_dtype", kv_cache_dtype)
    keys, values = _layouts.hnd(key_cache, value_cache, fp8)
    require_tensor("value", value)
    if value.ndim == 3 and value.shape[2] < values.shape[3]:
        values = values[..., : value.shape[2]]
    infernel.write_cache(key, value, keys, values, slot_mapping, **_vllm.scales(fp8, k_scale, v_scale))


@own_names
def vllm_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    """`reshape_and_cache_flash` without fp8."""
    reshape_and_cache_flash(key, value, key_cache, value_cache, slot_mapping, "auto", 1.0, 1.0)


@own_names
def vllm_cache_ops_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    """`write_cache` into caches of any shape, whose blocks are HND in memory."""
    require_tensor("key", key)
    check_tensor("key", key, FLOATS, ["tokens", "kv_heads", "head_size"])
    caches = _layouts.hnd_in_memory(key_cache, value_cache, key.shape[1], -1, key.shape[2])
    infernel.write_cache(key, value, *caches, slot_mapping)


@own_names
def vllm_reshape_and_cache_v4(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    """`write_cache` into the layouts that `vllm_paged_attention_v4` reads."""
    infernel.write_cache(key, value, *_layouts.v4(key_cache, value_cache), slot_mapping)


@own_names
def vllm_copy_blocks(key_caches: list[Tensor], value_caches: list[Tensor], block_mapping: Tensor) -> None:
    """`copy_blocks` within each layer's caches. No pair may write a block that another reads or writes."""
    paged_attention.copy_blocks(key_caches, value_caches, block_mapping)


@own_names
def vllm_swap_blocks(src: Tensor, dst: Tensor, mapping: Tensor) -> None:
    """`copy_blocks` from `src` to `dst`."""
    infernel.copy_blocks([src], [dst], *_vllm.id_columns("mapping", mapping))


@own_names
def ref_reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
) -> None:
    """`reshape_and_cache_flash` in PyTorch."""
    with infernel.use_backend("torch"):
        reshape_and_cache_flash(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale)


@own_names
def ref_vllm_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    """`vllm_reshape_and_cache` in PyTorch."""
    with infernel.use_backend("torch"):
        vllm_reshape_and_cache(key, value, key_cache, value_cache, slot_mapping)


@own_names
def ref_vllm_reshape_and_cache_v4(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    """`vllm_reshape_and_cache_v4` in PyTorch."""
    with infernel.use_backend("torch"):
        vllm_reshape_and_cache_v4(key, value, key_cache, value_cache, slot_mapping)


@own_names
def ref_vllm_copy_blocks(key_caches: list[Tensor], value_caches: list[Tensor], block_mapping: Tensor) -> None:
    """`vllm_copy_blocks` in PyTorch. It reads all of a cache's source blocks before it writes any."""
    with infernel.use_backend("torch"):
        vllm_copy_blocks(key_caches, value_caches, block_mapping)


@own_names
def ref_vllm_swap_blocks(src: Tensor, dst: Tensor, mapping: Tensor | Sequence[Sequence[int]]) -> None:
    """`vllm_swap_blocks` in PyTorch, one pair after another."""
    source_ids, destination_ids = _vllm.id_columns("mapping", torch.as_tensor(mapping, device="cpu"))
    with infernel.use_backend("torch"):
        for pair in zip(source_ids.split(1), destination_ids.split(1), strict=True):
            infernel.copy_blocks([src], [dst], *pair)
