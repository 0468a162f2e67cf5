"""The gate functions of SwiGLU and GeGLU."""

import triton
import triton.language as tl

from infernel.device.softmax import LOG2_E


@triton.jit
def activate(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu":
        return 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476))
    else:
        # (1 + tanh(y)) / 2 is sigmoid(2 y), which reaches 0 and 1 without a NaN.
        logit = gate if ACTIVATION == "silu" else 1.5957691216057308 * gate * (1 + 0.044715 * gate * gate)
        return gate / (1 + tl.exp2(logit * -LOG2_E))
