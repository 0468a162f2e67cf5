"""Benchmarks of the ops on attention states: the merge, and lightning attention."""

from functools import partial

from torch import Tensor

from infernel.testing import peers
from infernel.testing.agreement import close
from infernel.testing.entry import Benchmark
from infernel.testing.ops.attention_states import lightning_step, two_results
from infernel.testing.timing import Work


def _sglang_merge(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, out: Tensor, lse: Tensor) -> Work:
    return partial(peers.sglang_ops().merge_state_v2.default, a, a_lse, b, b_lse, out, lse)


def _vllm_merge(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, out: Tensor, lse: Tensor) -> Work:
    """Its logs are head-major."""
    merge = peers.vllm()._C.merge_attn_states
    a_lse, b_lse, lse = (logs.T.contiguous() for logs in (a_lse, b_lse, lse))
    return lambda: merge(out, lse, a, a_lse, b, b_lse, None) or (out, lse.T)


BENCHMARKS = {
    "merge_attention": [
        Benchmark(
            f"{t} x 32 x 128",
            partial(two_results, shape=(t, 32, 128)),
            t * 32 * 780,
            peers={"SGLang": _sglang_merge, "vLLM": _vllm_merge},
            agreement=close("out", "lse"),
        )
        for t in (16, 4096)
    ],
    "lightning_attention": [
        Benchmark(f"{b} x 64 heads of 128 x 128", partial(lightning_step, shape=(b, 64, 128, 128)), b * 64 * 132096)
        for b in (1, 64)
    ],
}
