"""Benchmarks of the norms."""

from functools import partial

from torch import Tensor

from infernel.testing import peers
from infernel.testing.agreement import close
from infernel.testing.entry import Benchmark, EagerCalls, Peer
from infernel.testing.ops.norm import norm_rows, rows_with_residual
from infernel.testing.timing import Work


def _vllm(x: Tensor, weight: Tensor, out: Tensor, residual: Tensor | None = None) -> Work:
    if residual is None:
        return partial(peers.vllm()._C.rms_norm, out, x, weight, 1e-6)
    return partial(peers.vllm()._C.fused_add_rms_norm, x, residual, weight, 1e-6)


def _sglang(x: Tensor, weight: Tensor, out: Tensor, residual: Tensor | None = None, *, pdl: bool) -> Work:
    if residual is None:
        return partial(peers.sglang_ops().rmsnorm.default, out, x, weight, 1e-6, pdl)
    return partial(peers.sglang_ops().fused_add_rmsnorm.default, x, residual, weight, 1e-6, pdl)


PEERS: dict[str, Peer] = {
    "vLLM": _vllm,
    "SGLang": partial(_sglang, pdl=False),
    "SGLang with PDL": partial(_sglang, pdl=True),
}
ONE_TOKEN = EagerCalls(lambda arguments, count: arguments, [1] * 3, [1] * 500)

BENCHMARKS = {
    "rms_norm": [
        *(Benchmark(f"{t} x 4096", partial(norm_rows, shape=(t, 4096)), 4 * t * 4096, peers=PEERS) for t in (16, 8192)),
        *(
            Benchmark(
                f"{label}residual, {t} x {width}",
                partial(rows_with_residual, shape=(t, width)),
                8 * t * width,
                peers=PEERS,
                agreement=close("out", "residual"),
            )
            for label, t, width in (("", 16, 4096), ("", 8192, 4096), ("untuned, ", 777, 3584))
        ),
        Benchmark("host time, eager", partial(norm_rows, shape=(1, 4096)), 4 * 4096, peers=PEERS, eager=ONE_TOKEN),
    ],
}
