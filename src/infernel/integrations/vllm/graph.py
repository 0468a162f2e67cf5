"""Reading and editing the FX graph that Dynamo traced. Its ops are not functional, and its views are explicit."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

RESHAPES = "view", "reshape", "flatten", "unflatten", "contiguous"
SPLITS = "split", "split_with_sizes", "chunk"


def name_of(node: Any) -> str | None:
    """`namespace::name` for a registered op, and the bare name for a method or a function."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return None
    target: Any = getattr(node.target, "overloadpacket", node.target)
    if isinstance(target, torch._ops.OpOverloadPacket):
        return target._qualified_op_name
    return getattr(target, "__name__", target)


def value_of(node: Node) -> Any:
    return node.meta.get("example_value")


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value_of(node), Tensor)


def are_equal(a: Any, b: Any) -> bool:
    """Of sizes or shapes, for every token count."""
    return statically_known_true(sym_eq(a, b))


def item_of(node: Any, index: int) -> Any:
    """The node of which this is that output, or None."""
    return node.args[0] if name_of(node) == "getitem" and node.args[1] == index else None


def source(node: Any, users: int = 1) -> Any:
    """What `node` is a reshape of. None if it has more than `users`, or any step before it has a second one."""
    if len(node.users) > users:
        return None
    return source(node.args[0]) if name_of(node) in RESHAPES else node


def parameter(node: Any) -> Any:
    """Looks through `.data`."""
    return node.args[0] if name_of(node) == "_get_data_attr" else node


def _is_view(node: Node, base: Any) -> bool:
    if name_of(node) in SPLITS or (name_of(node) == "getitem" and name_of(base) in SPLITS):
        return True
    if not (is_tensor(node) and is_tensor(base)):
        return False
    return torch._C._is_alias_of(value_of(node), value_of(base))  # type: ignore[attr-defined]


def is_private(node: Any, readers: set[Node]) -> bool:
    """Whether the graph made this tensor, and only `readers` still see its memory, so that it may be overwritten."""
    if node.op == "placeholder":
        return False
    others = [user for user in node.users if user not in readers]
    if name_of(node) in SPLITS:  # Its other parts lie elsewhere.
        is_seen = any(user.args[1:] == reader.args[1:] for user in others for reader in readers)
    else:
        is_seen = any(user > min(readers) or _is_view(user, node) for user in others)
    bases = [base for base in node.all_input_nodes if _is_view(node, base)]
    return not is_seen and all(is_private(base, {node}) for base in bases)


def only_reshapes_between(first: Node, last: Node) -> bool:
    """Sizes and parameters may be read there too."""
    node = first.next
    while node is not last and (name_of(node) in (*RESHAPES, "view_as", "size", "getitem", "_get_data_attr")):
        node = node.next
    return node is last


def add(before: Node, target: Any, *arguments: Any) -> Node:
    """Inserts a call of a function, or of the method that a string names."""
    is_method = isinstance(target, str)
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_method" if is_method else "call_function", target, arguments)
    values: Any = map_arg(arguments, value_of)
    mode = next(value for value in tree_leaves(values) if isinstance(value, FakeTensor)).fake_mode
    with mode, enable_python_dispatcher():
        node.meta["example_value"] = getattr(values[0], target)(*values[1:]) if is_method else target(*values)
    return node


def outputs(before: Node, node: Node) -> list[Node]:
    return [add(before, operator.getitem, node, index) for index in range(len(value_of(node)))]


def erase(node: Node) -> None:
    """Also what only it used, if it has no user itself."""
    if not node.users and node.op != "placeholder" and not node._erased:
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for item in inputs:
            erase(item)


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    erase(old)
