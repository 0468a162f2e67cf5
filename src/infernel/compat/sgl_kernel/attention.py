"""`sgl_kernel.attention`: MLA decode, merging attention states, and lightning attention."""

from typing import Any

from torch import Tensor

from infernel.attention.merge import merge_attention
from infernel.attention.mla.op import mla_attention
from infernel.compat._names import own_names
from infernel.compat.sgl_kernel._ops import RAW
from infernel.recurrent.lightning import lightning_attention
from infernel.runtime.checks import FLOATS, check_tensor, require, require_tensor

__all__ = [
    "cutlass_mla_decode",
    "cutlass_mla_get_workspace_size",
    "lightning_attention_decode",
    "merge_state",
    "merge_state_v2",
]

# What the older `cutlass_mla_decode` builds in: DeepSeek's sizes, and its head size before absorption.
_LATENT_SIZE, _ROPE_SIZE = 512, 64
_BUILT_IN_SCALE = (128 + 64) ** -0.5
# Nothing uses the workspace, but callers allocate it.
_WORKSPACE_BYTES = 16

_MERGE = "(Tensor v_a, Tensor s_a, Tensor v_b, Tensor s_b, Tensor(a!) v_merged, Tensor(b!) s_merged) -> ()"


@RAW.define(
    "lightning_attention_decode(Tensor q, Tensor k, Tensor v, Tensor past_kv, Tensor slope, Tensor(a!) output, "
    "Tensor(b!) new_kv) -> ()"
)
@own_names
def lightning_attention_decode(
    q: Tensor, k: Tensor, v: Tensor, past_kv: Tensor, slope: Tensor, output: Tensor, new_kv: Tensor
) -> None:
    """`lightning_attention`, with a dimension of 1 for the token."""
    for name, tensor in ("q", q), ("k", k), ("v", v), ("output", output):
        require_tensor(name, tensor)
        check_tensor(name, tensor, FLOATS, ["batch", "heads", 1, "size"])
    require_tensor("slope", slope)
    require_tensor("new_kv", new_kv)
    lightning_attention(
        q[:, :, 0], k[:, :, 0], v[:, :, 0], past_kv, slope.flatten(), new_state=new_kv, out=output[:, :, 0]
    )


@own_names
def merge_state(
    v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, v_merged: Tensor | None = None, s_merged: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`merge_attention` with logarithms in base 2."""
    return merge_attention(v_a, s_a.float(), v_b, s_b.float(), base=2.0, out=v_merged, lse=s_merged)


@own_names
def merge_state_v2(
    v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, v_merged: Tensor | None = None, s_merged: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`merge_attention` with natural logarithms."""
    return merge_attention(v_a, s_a.float(), v_b, s_b.float(), out=v_merged, lse=s_merged)


@RAW.define(f"merge_state{_MERGE}")
def _raw_merge_state(*arguments: Tensor) -> None:
    merge_state(*arguments)


@RAW.define(f"merge_state_v2{_MERGE}")
def _raw_merge_state_v2(*arguments: Tensor) -> None:
    merge_state_v2(*arguments)


def cutlass_mla_decode(*arguments: Any, **keywords: Any) -> Tensor:
    """`mla_attention`, in either of two forms. A call that gives no `sm_scale` is the second.

        (q_nope, q_pe, kv_c_and_k_pe_cache, seq_lens, page_table, workspace, sm_scale, num_kv_splits=1)
        (q_nope_and_q_pe, kv_c_and_k_pe_cache, seq_lens, page_table, workspace, num_kv_splits=-1)

    The second scales by `192 ** -0.5`. Neither needs the workspace or the number of splits.
    """
    if len(arguments) >= 7 or "sm_scale" in keywords:
        return _decode(None, *arguments, **keywords)
    return _decode_joined(None, *arguments, **keywords)


@own_names
def _decode(
    out: Tensor | None,
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c_and_k_pe_cache: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    workspace: Tensor,
    sm_scale: float,
    num_kv_splits: int = 1,
) -> Tensor:
    return mla_attention(q_nope, q_pe, kv_c_and_k_pe_cache, page_table, seq_lens, scale=sm_scale, out=out)


def _decode_joined(
    out: Tensor | None,
    q_nope_and_q_pe: Tensor,
    kv_c_and_k_pe_cache: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    workspace: Tensor,
    num_kv_splits: int = -1,
) -> Tensor:
    require_tensor("q_nope_and_q_pe", q_nope_and_q_pe)
    check_tensor("q_nope_and_q_pe", q_nope_and_q_pe, FLOATS, ["batch", "heads", _LATENT_SIZE + _ROPE_SIZE])
    q_nope, q_pe = q_nope_and_q_pe.split([_LATENT_SIZE, _ROPE_SIZE], 2)
    return _decode(out, q_nope, q_pe, kv_c_and_k_pe_cache, seq_lens, page_table, workspace, _BUILT_IN_SCALE)


@RAW.define(
    "cutlass_mla_decode(Tensor(a!) out, Tensor q_nope, Tensor q_pe, Tensor kv_c_and_k_pe_cache, Tensor seq_lens, "
    "Tensor page_table, Tensor(b!)? workspace=None, float? sm_scale=None, int num_kv_splits=-1) -> ()"
)
def _raw_decode(*arguments: Any) -> None:
    """One schema takes both forms, since callers name its `default` overload. The older fills the first six places."""
    (_decode_joined if len(arguments) == 6 else _decode)(*arguments)


def cutlass_mla_get_workspace_size(
    max_seq_len: int, num_batches: int, sm_count: int = 0, num_kv_splits: int = 1
) -> int:
    """A token size: decode takes its scratch from PyTorch's allocator."""
    require(max_seq_len > 0, "max_seq_len", "be positive", max_seq_len)
    require(num_batches > 0, "num_batches", "be positive", num_batches)
    return _WORKSPACE_BYTES


@RAW.define(
    "cutlass_mla_get_workspace_size(int max_seq_len, int num_batches, int sm_count, int num_kv_splits=-1) -> int"
)
def _raw_workspace_size(*sizes: int) -> int:
    return _WORKSPACE_BYTES
