"""The plugin's fusions: walks over the whole traced graph, before vLLM splits it at the attention layers.

vLLM's own passes see one piece at a time, and the cache update is in none of them. A fusion takes the last node of its
pattern, and says whether it matched. They run in the graph's order, so each sees what the earlier ones made.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.fx import GraphModule, Node
from vllm import ir
from vllm.compilation import backends
from vllm.compilation.passes.pass_manager import PostGradPassManager

from infernel.integrations.vllm.activation import gated_activation
from infernel.integrations.vllm.families import chosen_families
from infernel.integrations.vllm.graph import (
    add,
    are_equal,
    is_tensor,
    item_of,
    name_of,
    only_reshapes_between,
    outputs,
    parameter,
    replace,
    source,
    value_of,
)
from infernel.integrations.vllm.quantizers import activation_and_quantize, norm_and_quantize, quantize
from infernel.integrations.vllm.rope_and_write import UPDATE, rope_and_write
from infernel.integrations.vllm.rope_fusion import fuse_rope
from infernel.integrations.vllm.start import logger
from infernel.integrations.vllm.unquantized import linear, linear_and_activation, linear_and_norm

NORM, NORM_OF_SUM = "vllm_ir::rms_norm", "vllm_ir::fused_add_rms_norm"
NORM_ARGUMENTS: dict[str | None, tuple[str, ...]] = {
    NORM: ("x", "weight", "epsilon", "variance_size"),
    NORM_OF_SUM: ("x", "x_residual", "weight", "epsilon", "variance_size"),
}


def _is_our_norm(weight: Any, variance_size: int | None) -> bool:
    """A weight that is an input of the graph is there wherever the fused op is put."""
    is_first = all(op.get_priority()[:1] == ["infernel"] for op in (ir.ops.rms_norm, ir.ops.fused_add_rms_norm))
    is_plain = weight is None or (parameter(weight).op == "placeholder" and value_of(weight).ndim == 1)
    return is_first and is_plain and variance_size is None


def _rows(before: Node, x: Node) -> Node:
    return add(before, "reshape", x, -1, value_of(x).shape[-1])


def fuse_sum(norm: Any) -> bool:
    """Transformers' models add the residual themselves."""
    total, weight, eps, variance_size = norm.args
    if name_of(total) != "add" or total.kwargs or not all(map(is_tensor, total.args)) or min(total.users) is not norm:
        return False
    residual, branch = sorted(total.args)
    a, b = value_of(residual), value_of(branch)
    if not (_is_our_norm(weight, variance_size) and a.dtype == b.dtype and are_equal(a.shape, b.shape)):
        return False
    fused = add(total, ir.ops.fused_add_rms_norm.torch_op, branch, residual, parameter(weight), eps, None)
    normalised, summed = outputs(total, fused)
    replace(norm, normalised)
    if total.users:
        replace(total, summed)
    return True


def fuse_norm_and_quantize(node: Any) -> bool:
    rows, *form = node.args
    result = source(rows)
    norm = result if name_of(result) == NORM else item_of(result, 0)
    if name_of(norm) != (NORM if norm is result else NORM_OF_SUM):
        return False
    *terms, weight, eps, variance_size = norm.args
    if weight is None or not _is_our_norm(weight, variance_size) or value_of(weight).shape != value_of(rows).shape[1:]:
        return False
    a, b = value_of(terms[0]), value_of(terms[-1])
    # vLLM may fuse an all-reduce with the norm after it, which saves more.
    if a.dtype != b.dtype or not are_equal(a.shape, b.shape) or name_of(source(terms[0])) == "vllm::all_reduce":
        return False
    # As in `norm.py`, the sum goes into the branch. Inductor drops the copy.
    total = add(norm, "clone", _rows(norm, terms[0])) if len(terms) == 2 else None
    fused = add(norm, norm_and_quantize.op, _rows(norm, terms[-1]), total, parameter(weight), eps, *form)
    for user in [user for user in norm.users if total and item_of(user, 1)]:
        replace(user, add(norm, "view_as", total, terms[0]))
    replace(node, fused)
    return True


def fuse_activation_and_quantize(node: Any) -> bool:
    rows, *form = node.args
    gated = source(rows)
    if name_of(gated) != gated_activation.name or value_of(gated).shape[-1] != value_of(rows).shape[1]:
        return False
    x, activation = gated.args
    replace(node, add(gated, activation_and_quantize.op, _rows(gated, x), activation, *form))
    return True


def _linear_before(node: Node) -> Any:
    """Our unquantized layer whose result this is, if nothing else uses that."""
    gemm = source(node)
    if name_of(gemm) != linear.name or value_of(gemm).shape[1] != value_of(node).shape[-1]:
        return None
    return gemm if gemm.args[3] == value_of(gemm.args[0]).dtype else None


def fuse_linear_and_activation(gated: Any) -> bool:
    x, activation = gated.args
    # At most one size may follow the tokens.
    shape = [size if isinstance(size, int) else -1 for size in value_of(gated).shape]
    if not (gemm := _linear_before(x)) or shape.count(-1) > 1:
        return False
    fused = add(gemm, linear_and_activation.op, *gemm.args[:3], activation)
    replace(gated, add(gated, "view", fused, *shape))
    return True


def fuse_linear_and_norm(norm: Any) -> bool:
    branch, residual, weight, eps, variance_size = norm.args
    a, b, gemm = value_of(branch), value_of(residual), _linear_before(branch)
    if not (gemm and residual < gemm and weight is not None and _is_our_norm(weight, variance_size)):
        return False
    if a.dtype != b.dtype or not are_equal(a.shape, b.shape) or any(name_of(user) != "getitem" for user in norm.users):
        return False
    if not only_reshapes_between(gemm, norm):  # Anything else might write the residual.
        return False
    fused = add(gemm, linear_and_norm.op, *gemm.args[:3], _rows(gemm, residual), parameter(weight), eps)
    results = outputs(gemm, fused)
    for user in [*norm.users]:
        replace(user, add(norm, "view_as", results[user.args[1]], residual))
    return True


# What the log calls it, the op that ends its pattern, the fusion, and the families that it needs.
Fusion = tuple[str, str, Callable[[Node], bool], set[str]]
FUSIONS: tuple[Fusion, ...] = (
    ("sum and norm", NORM, fuse_sum, {"norm"}),
    ("rope and cache write", UPDATE, fuse_rope, {"rope", "attention"}),
    ("norm and quantize", quantize.name, fuse_norm_and_quantize, {"norm", "linear"}),
    ("activation and quantize", quantize.name, fuse_activation_and_quantize, {"activation", "linear"}),
)
# A second walk, which takes what the first has made and left.
GEMM_FUSIONS: tuple[Fusion, ...] = (
    ("GEMM and activation", gated_activation.name, fuse_linear_and_activation, {"activation", "linear"}),
    ("GEMM and norm", NORM_OF_SUM, fuse_linear_and_norm, {"norm", "linear"}),
)


def fuse(module: GraphModule, is_write_eager: bool) -> Counter[str]:
    chosen, counts = set(chosen_families()), Counter[str]()
    for node in module.graph.find_nodes(op="call_method", target="new_empty"):
        if not node.users:  # It would count as a second user of its tensor.
            module.graph.erase_node(node)
    for node in module.graph.nodes:
        # Dynamo records the arguments as they were given, and the fusions take them by position.
        if (name := name_of(node)) in NORM_ARGUMENTS:
            names = NORM_ARGUMENTS[name][len(node.args) :]
            node.args, node.kwargs = (*node.args, *map(node.kwargs.get, names)), {}
    for walk in FUSIONS, GEMM_FUSIONS:
        fusions = [fusion for fusion in walk if fusion[3] <= chosen and (is_write_eager or fusion[1] != UPDATE)]
        for node in [*module.graph.nodes]:
            name = name_of(node)
            for label, last, fusion, _ in fusions:
                if name == last and not node._erased and not node.kwargs and fusion(node):
                    counts[label] += 1
    module.graph.lint()
    module.recompile()
    return counts


@cache
def register() -> None:
    """vLLM has no hook for the whole graph."""
    stock = backends.split_graph

    def split_graph(graph: GraphModule, splitting_ops: list[str]) -> Any:
        with torch.no_grad():
            counts = fuse(graph, UPDATE in splitting_ops)
        logger.info("infernel fused: %s", ", ".join(f"{n} x {label}" for label, n in counts.items()) or "nothing")
        return stock(graph, [*splitting_ops, rope_and_write.name] if UPDATE in splitting_ops else splitting_ops)

    backends.split_graph = split_graph


class CpuPassManager(PostGradPassManager):
    def configure(self, config: Any) -> None:
        """The last pass looks for ops that vLLM has only on a GPU."""
        super().configure(config)
        self.fix_functionalization = self.post_cleanup
