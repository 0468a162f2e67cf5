"""Functions that a compiled graph calls as one op."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.utils.torch_utils import direct_register_custom_op


class Opaque:
    """`vllm::infernel_<name>` in a graph. It takes its arguments by position. Eager calls skip the dispatcher."""

    def __init__(self, function: Callable[..., Any], writes: tuple[str, ...], fake: Callable[..., Any]) -> None:
        name = f"infernel_{function.__name__}"
        direct_register_custom_op(name, function, [*writes], fake)
        self.function, self.name, self.op = function, f"vllm::{name}", getattr(torch.ops.vllm, name).default

    def __call__(self, *arguments: Any) -> Any:
        return self.op(*arguments) if torch.compiler.is_compiling() else self.function(*arguments)


def opaque(*writes: str, fake: Callable[..., Any] | None = None) -> Callable[[Callable[..., Any]], Opaque]:
    """A function that only calls infernel's ops is its own `fake`."""
    return lambda function: Opaque(function, writes, fake or function)
