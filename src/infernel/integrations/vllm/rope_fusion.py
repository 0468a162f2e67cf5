"""Finds the rope before a cache update in a traced graph, and makes the two one `rope_and_write`."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from vllm import ir
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.attention import Attention

from infernel.integrations.vllm.graph import (
    add,
    are_equal,
    erase,
    is_private,
    is_tensor,
    item_of,
    name_of,
    parameter,
    source,
    value_of,
)
from infernel.integrations.vllm.rope_and_write import reads_only_the_cache, rope_and_write


class Rope(NamedTuple):
    inputs: list[Node]
    """The query and the key."""
    table: Node
    positions: Node | None
    is_neox: bool
    is_head_major: bool
    """Whether the inputs are `[1, heads, tokens, size]`."""


def _arguments(node: Any, name: str, count: int) -> tuple[Any, ...]:
    """Those of a call of `name` that has one user, or else as many Nones."""
    is_match = name_of(node) == name and len(node.users) == 1 and len(node.args) == count and not node.kwargs
    return node.args if is_match else (None,) * count


def _is_swap(node: Any) -> bool:
    return name_of(node) == "transpose" and node.args[1:] == (1, 2) and value_of(node).ndim == 4


def _joined(node: Any) -> Any:
    """What `node` concatenates along its last dimension, or ()."""
    return node.args[0] if name_of(node) == "cat" and [*node.args[1:], *node.kwargs.values()] == [-1] else ()


def _ir_rope(query: Any, key: Any, size: int) -> Rope | None:
    rope = item_of(query, 0)
    if name_of(rope) != "vllm_ir::rotary_embedding" or item_of(key, 1) is not rope or len(rope.users) != 2:
        return None
    positions, *inputs, head_size, table, is_neox = rope.args
    is_served = ir.ops.rotary_embedding.get_priority()[:1] == ["infernel"] and head_size == size
    is_served = is_served and (value_of(positions).ndim, value_of(table).ndim) == (1, 2)
    is_free = all(is_private(x, {rope}) for x in inputs) and inputs[0] is not inputs[1]
    return Rope(inputs, table, positions, is_neox, False) if is_served and is_free else None


def _rotate_half(node: Any, half: int) -> tuple[Any, Any, Any] | None:
    """`x`, `cos` and `sin` of `(x * cos + cat(-x[..., half:], x[..., :half]) * sin).transpose(1, 2)`."""
    straight, crossed = _arguments(node.args[0] if _is_swap(node) else None, "add", 2)
    (x, cos), (swapped, sin) = _arguments(straight, "mul", 2), _arguments(crossed, "mul", 2)
    if len(parts := _joined(swapped)) != 2 or not is_tensor(x) or value_of(x).shape[-1] != 2 * half:
        return None
    (high,), low = _arguments(parts[0], "neg", 1), parts[1]
    halves = [_arguments(part, "getitem", 2) for part in (low, high)]
    is_match = halves == [(x, (..., slice(None, half))), (x, (..., slice(half, None)))] and len(swapped.users) == 1
    return (x, cos, sin) if is_match and is_private(x, {straight, low, high}) else None


def _has_equal_halves(node: Any) -> bool:
    """Transformers' cosines and sines are those of `cat(angles, angles)`, scaled and cast."""
    is_scaled = name_of(node) == "mul" and isinstance(node.args[1], int | float)
    if is_scaled or name_of(node) in ("to", "cos", "sin"):
        return _has_equal_halves(node.args[0])
    parts = _joined(node)
    return len(parts) == 2 and parts[0] is parts[1]


def _transformers_rope(query: Any, key: Any, size: int) -> Rope | None:
    if not ((first := _rotate_half(query, size // 2)) and (second := _rotate_half(key, size // 2))):
        return None
    if first[1:] != second[1:] or any(name_of(x) != "unsqueeze" or x.args[1:] != (1,) for x in first[1:]):
        return None
    factors, x = [x.args[0] for x in first[1:]], value_of(first[0])
    kinds = {value_of(node).dtype for node in (first[0], second[0], *factors)}
    fits = x.shape[0] == 1 and all(are_equal(value_of(node).shape, (1, *x.shape[2:])) for node in factors)
    if not (fits and len(kinds) == 1 and all(map(_has_equal_halves, factors))):
        return None
    return Rope([first[0], second[0]], _table(*factors), None, True, True)


def _table(cos: Node, sin: Node) -> Node:
    """A row for each token. It is made once, for all the layers."""
    for user in cos.users:
        if user.meta.get("infernel_table_with") is sin:
            return next(iter(user.users))
    after, first_half = max(cos, sin).next, (0, slice(None), slice(None, value_of(cos).shape[-1] // 2))
    halves = [add(after, operator.getitem, node, first_half) for node in (cos, sin)]
    halves[0].meta["infernel_table_with"] = sin
    return add(after, torch.cat, halves, 1)


def _qk_norm(inputs: list[Node], size: int) -> tuple[list[Node], tuple[Any, ...]]:
    """If each head has just been normalised: what went into that, and the two weights and `eps`."""
    norms = [source(x, users=3) for x in inputs]
    if ir.ops.rms_norm.get_priority()[:1] != ["infernel"] or any(name_of(x) != "vllm_ir::rms_norm" for x in norms):
        return inputs, ()
    for norm in norms:
        x, weight, eps, variance_size = norm.args
        is_plain = is_tensor(weight) and value_of(weight).shape == (size,) and variance_size is None
        if not (is_plain and eps == norms[0].args[2] and is_private(x, {norm})):
            return inputs, ()
    return [norm.args[0] for norm in norms], (*(parameter(norm.args[1]) for norm in norms), eps)


def fuse_rope(update: Node) -> bool:
    attention: Any = update.next
    if name_of(attention) != "vllm::unified_attention_with_output" or attention.args[1:3] != update.args[:2]:
        return False
    # The name of the layer is an input of the graph, so all of them must qualify.
    layers = get_forward_context().no_compile_layers.values() if is_forward_context_available() else None
    if not layers or not all(reads_only_the_cache(layer) for layer in layers if isinstance(layer, Attention)):
        return False
    rotated, size = attention.args[:2], value_of(attention.args[0]).shape[-1]
    query, key = source(rotated[0]), source(rotated[1], users=2)
    rope = _ir_rope(query, key, size) or _transformers_rope(query, key, size)
    if rope is None:
        return False
    inputs = rope.inputs
    if rope.is_head_major:
        inputs = [x.args[0] if _is_swap(x) else add(update, "transpose", x, 1, 2) for x in inputs]  # type: ignore[misc]
    inputs, norm = _qk_norm(inputs, size)
    heads = [add(update, "reshape", x, -1, *value_of(old).shape[1:]) for x, old in zip(inputs, rotated, strict=True)]
    arguments = *heads, *update.args[1:], rope.table, rope.positions, rope.is_neox, *norm
    with update.graph.inserting_before(update):
        update.graph.call_function(rope_and_write.op, arguments)
    # The attention now follows the write because it reads the query.
    attention.args = *heads, *attention.args[2:]
    attention.update_kwarg("kv_cache_dummy_dep", None)
    erase(update)
    erase(rotated[0])
    return True
