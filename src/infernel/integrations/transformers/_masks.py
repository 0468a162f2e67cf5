"""Transformers' masks as sequences of `paged_attention`: runs of queries, each with a range of keys."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from infernel.integrations.transformers._refusals import is_recording, refuse_unless, unsupported


class Sequences(NamedTuple):
    """Arguments of `paged_attention`."""

    query_starts: Tensor | None
    """Into the batch's flattened queries. None if each query is a sequence."""
    rows: Tensor
    """Each sequence's row of the batch."""
    key_starts: Tensor
    """Within that row."""
    seq_lens: Tensor
    window: int | None = None
    lookahead: int | None = 0


@dataclass(eq=False)
class Mask:
    """Stands for a `[batch, 1, queries, keys]` mask.

    It is not a tensor, so a model that edits its mask or applies it by itself gets an error and not a wrong answer.
    """

    shape: tuple[int, int, int, int]
    parts: tuple[Sequences, ...]
    """A call each. A query sees keys in one of them at most, and the others give it zeros."""
    key_order: Tensor | None = None
    """`[batch, keys]`, if the padding has holes: the keys must first be gathered in this order, which closes them."""
    is_splittable: bool = False
    """Whether it has no padding and no chunks, so that its window and lookahead hold for any packed sequence in it."""
    ranges: tuple[Tensor, Tensor] | None = None
    """Each query's first key and the end of its keys, `[batch, queries]`."""

    ndim = 4

    def __getitem__(self, index: Any) -> "Mask":
        """Only a slice of the queries: Gemma 4 takes just the last ones through the layers that reuse earlier keys."""
        is_slices = isinstance(index, tuple) and len(index) == 4 and all(isinstance(item, slice) for item in index)
        if self.ranges is None or not is_slices or any(index[axis] != slice(None) for axis in (0, 1, 3)):
            self._refuse()
        first, end = (bound[:, index[2]] for bound in self.ranges)
        if (shape := (*self.shape[:2], first.shape[1], self.shape[3])) == self.shape:
            return self
        return Mask(shape, (_singly(first, end),), self.key_order, ranges=(first, end))

    def to(self, device: Any, **options: Any) -> "Mask":
        """For a model on several devices. Attention moves what it reads."""
        if not isinstance(device, torch.device | str | int) or "dtype" in options:
            self._refuse()
        return self

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise unsupported("a model that reads or edits its attention mask outside the attention interface")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __and__ = __rand__ = __or__ = __ror__ = __invert__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse
    # By default these would answer with a bool, which PyTorch takes for a mask.
    __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__
    dtype = device = property(_refuse)
    dim = size = expand = repeat = view = reshape = squeeze = unsqueeze = masked_fill = clone = _refuse


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Tensor | int = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    config: Any = None,
    **options: Any,
) -> Mask:
    """The function for `AttentionMaskInterface`. Its work and memory grow with queries plus keys, not their product."""
    if isinstance(attention_mask, Mask):  # For a static cache, `generate` makes the masks and the model asks again.
        return attention_mask
    # Transformers sets `use_vmap` for any function that is not its own. Older tracers cannot read `__module__`.
    if use_vmap or not (torch.compiler.is_compiling() or mask_function.__module__ == masking_utils.__name__):
        raise unsupported("a custom mask function (or_mask_function or and_mask_function)")
    if attention_mask is not None and attention_mask.ndim != 2:
        raise unsupported(f"a {attention_mask.ndim}D attention_mask")
    device = torch.device(device)
    # Only Transformers' bidirectional masks come with this option.
    is_two_way = "allow_is_bidirectional_skip" in options or mask_function is masking_utils.bidirectional_mask_function
    # It forbids skipping a decode step's mask if the cache is static, so that its own functions do not wait either.
    is_static_step = q_length == 1 and not is_two_way and not options.get("allow_is_causal_skip", True)
    may_wait = not is_static_step and not is_recording(device)

    # A closure cannot be opened under torch.compile. So the arguments say what the function should be, and it is
    # then asked at the edges of each query's range.
    window = local_size + 1 if is_two_way and local_size is not None else local_size
    lookahead = local_size if is_two_way else 0
    rows = torch.arange(batch_size, device=device)
    position = (torch.arange(q_length, device=device) + (q_offset - kv_offset)).expand(batch_size, -1)
    first = torch.zeros_like(position) if window is None else (position + (1 - window)).clamp(0, kv_length)
    end = torch.full_like(position, kv_length) if lookahead is None else (position + 1 + lookahead).clamp(0, kv_length)

    def sees(query: Tensor, key: Tensor) -> Tensor:
        return mask_function(rows[:, None, None], rows.new_zeros(()), query + kv_offset, key + kv_offset)

    opens_group = None
    is_chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    if mask_function not in (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function):
        may_be_packed = attention_mask is None and q_length == kv_length and not isinstance(q_offset, Tensor)
        if is_chunked or may_be_packed:
            group_first, group_end = _groups(sees, position, kv_length)
            first, end, opens_group = first.maximum(group_first), end.minimum(group_end), group_first == position
        edges = torch.stack([torch.zeros_like(first), first - 1, first, position, end - 1, end], -1)
        edges = edges.clamp(0, kv_length - 1)
        agrees = sees(position[..., None], edges) == ((edges >= first[..., None]) & (edges < end[..., None]))
        refuse_unless(agrees.all(), "this mask function, such as block_sequence_ids over an image's tokens", may_wait)

    key_order, real_end = None, None
    if attention_mask is not None:
        real = attention_mask[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
        first, end, real_end, key_order = _without_padding(
            F.pad(real, (0, kv_length - real.shape[1])), first, end, may_wait
        )

    shape, is_splittable = (batch_size, 1, q_length, kv_length), attention_mask is None and not is_chunked
    # The kernel counts windows and causality back from a sequence's last key, as if that were its last query's.
    is_alike = lookahead is None and opens_group is None
    is_aligned = not is_two_way or (not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length)
    if q_length == 1 or not (is_alike or (is_aligned and key_order is None)):
        return Mask(shape, (_singly(first, end),), key_order, is_splittable and q_length == 1, (first, end))

    is_past = None if real_end is None or is_alike else position >= real_end
    if may_wait and is_past is not None and not is_past.any():
        is_past = None
    if is_alike or (opens_group is None and is_past is None):
        starts = torch.arange(batch_size + 1, device=device) * q_length
        by_row = Sequences(starts, rows, first[:, 0], end[:, -1] - first[:, 0], window, lookahead)
        return Mask(shape, (by_row,), key_order, is_splittable, (first, end))

    def runs(opens: Tensor, ends: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return _runs(opens, first, ends, None if may_wait else most if opens_group is None else q_length)

    if is_past is None:
        assert opens_group is not None
        by_group = Sequences(*runs(opens_group, end, q_length), window, lookahead)
        return Mask(shape, (by_group,), None, is_splittable, (first, end))
    # Right padding lies past the last key, which breaks that alignment. It gets a call of its own, in which
    # neighbours that see the same keys share a sequence.
    assert real_end is not None
    opens = position == real_end
    tokens = runs(opens if opens_group is None else opens | opens_group, end.masked_fill(is_past, 0), 2)
    opens = opens | (is_past & (first != first.roll(1, 1)))
    padding = runs(opens, end.masked_fill(~is_past, 0), min(q_length, 2 + (window or 0)))
    return Mask(shape, (Sequences(*tokens, window, lookahead), Sequences(*padding, None, None)), ranges=(first, end))


def _singly(first: Tensor, end: Tensor) -> Sequences:
    """Each query as a sequence of its own."""
    rows = torch.arange(first.shape[0], device=first.device)[:, None].expand_as(first)
    return Sequences(None, rows.flatten(), first.flatten(), (end - first).flatten())


def _without_padding(
    real: Tensor, first: Tensor, end: Tensor, may_wait: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The ranges narrowed to real keys, where each row's real keys end, and `Mask.key_order`."""
    before = F.pad(real.cumsum(1), (1, 0))
    left_padding = (before[:, 1:] == 0).sum(1, keepdim=True)
    real_end, key_order = left_padding + before[:, -1:], None
    is_whole = (before.gather(1, real_end) == before[:, -1:]).all()
    if not may_wait:
        refuse_unless(is_whole, "a hole in attention_mask in a compiled, captured or static-cache step", may_wait)
    elif not is_whole:
        key_order, left_padding = (~real).argsort(dim=1, stable=True), torch.zeros_like(left_padding)
    return before.gather(1, first) + left_padding, before.gather(1, end) + left_padding, real_end, key_order


def _runs(opens: Tensor, first: Tensor, end: Tensor, most: int | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The tensors of `Sequences`, with one from each row's start and from each query that `opens` one.

    A graph's sizes cannot follow the data, so it has room for the `most` that a row can have, and the rest are empty.
    """
    batch, queries = opens.shape
    sequence = F.pad(opens[:, 1:], (1, 0), value=True).flatten().cumsum(0) - 1
    count = int(sequence[-1]) + 1 if most is None else batch * most
    starts = torch.searchsorted(sequence, torch.arange(count + 1, device=opens.device))
    opening = starts[:-1].clamp(max=batch * queries - 1)
    key_starts = first.flatten()[opening]
    seq_lens = (end.flatten()[starts[1:] - 1] - key_starts).clamp(min=0) * (starts[1:] > starts[:-1])
    return starts, opening // queries, key_starts, seq_lens


def _groups(sees: Callable[[Tensor, Tensor], Tensor], position: Tensor, keys: int) -> tuple[Tensor, Tensor]:
    """Where each query's packed sequence or chunk starts and ends. One starts at a token blind to the one before."""
    key = torch.arange(keys, device=position.device).expand(position.shape[0], -1)
    opens = ~sees(key[..., None], (key[..., None] - 1).clamp(min=0))[..., 0]
    group = opens.cumsum(1)
    own = group.gather(1, position.clamp(0, keys - 1))
    return torch.searchsorted(group, own), torch.searchsorted(group, own, right=True)
