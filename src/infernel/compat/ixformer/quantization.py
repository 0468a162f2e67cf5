"""ixformer's GPTQ calls."""

from torch import Tensor

from infernel.compat._names import own_names
from infernel.gemm.weight_only import gptq_matmul
from infernel.quant.packing import shuffle_gptq
from infernel.runtime.checks import require_tensor

__all__ = ["gptq_gemm", "vllm_gptq_shuffle"]


def _present(g_idx: Tensor | None) -> Tensor | None:
    """Engines say that there is no index with an empty tensor, or with one on the meta device."""
    if g_idx is None:
        return None
    require_tensor("g_idx", g_idx)
    return None if g_idx.is_meta or not g_idx.numel() else g_idx


@own_names
def gptq_gemm(
    input: Tensor,
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None,
    use_exllama: bool,
    weight_bits: int,
) -> Tensor:
    """`gptq_matmul`. With `use_exllama`, `g_idx` is the shuffle's permutation; without, it is each row's group."""
    permutation, groups = (_present(g_idx), None) if use_exllama else (None, _present(g_idx))
    return gptq_matmul(
        input, qweight, scales, qzeros, bits=weight_bits, shuffled=use_exllama, permutation=permutation, groups=groups
    )


@own_names
def vllm_gptq_shuffle(qweights: Tensor, g_idx: Tensor | None, weight_bits: int) -> None:
    """`packing.shuffle_gptq`, in place. `g_idx` is the argsort of the checkpoint's `g_idx`, or absent."""
    shuffled = shuffle_gptq(qweights, weight_bits, _present(g_idx))
    qweights.copy_(shuffled)
