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


@triton.jit
def glu(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """An expert's gated unit. LIMIT may be None."""
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, LIMIT, tl.PropagateNan.ALL), -LIMIT, tl.PropagateNan.ALL)
    if ACTIVATION == "swiglu_oai":
        return gate / (1 + tl.exp2(gate * (-1.702 * LOG2_E))) * (up + 1)
    else:
        return activate(gate, ACTIVATION) * up
