"""The function for `AttentionInterface`."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

import infernel
from infernel.integrations.transformers._masks import Mask, Sequences, describe_mask
from infernel.integrations.transformers._refusals import is_recording, refuse_gradients, refuse_unless, unsupported

# Models hand their attention whatever keywords they were given. These do not bear on its result.
_IGNORED = frozenset(
    (
        *("position_ids", "cache_position", "seq_idx", "use_cache", "deterministic", "return_dict"),
        *("output_hidden_states", "output_router_logits", "logits_to_keep", "labels", "shift_labels"),
        *("num_items_in_batch", "max_length_q", "max_length_k", "max_seqlen_q", "max_seqlen_k"),
        *("logits_indices", "logits_processor_args"),
    )
)


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    output_attentions: bool | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | dict[str, Tensor] | None = None,
    cache: Any = None,
    read_index: list[Tensor] | None = None,
    write_index: list[Tensor] | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, length, head_size]`, and returns `[batch, queries, heads, value head size]`."""
    sinks = sinks if s_aux is None else s_aux
    config = getattr(module, "config", None)
    refuse_gradients(query, key, value, sinks)
    for name, given in others.items():
        if given is not None and name not in _IGNORED:
            raise unsupported(f"the attention argument {name}")
    if dropout:
        raise unsupported(f"attention dropout of {dropout}, which model.eval() turns off")
    if getattr(config, "output_attentions", False) if output_attentions is None else output_attentions:
        raise unsupported("output_attentions, since it never forms the weights")
    if attention_mask is not None and not isinstance(attention_mask, Mask):
        raise unsupported(f"a {len(attention_mask.shape)}D attention_mask that the caller or the model made by itself")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)

    if read_index is not None:
        # Continuous batching, whose keys come packed. In Transformers 5.17 the model leaves the cache to us.
        layer_type, window = _paged_layer(module, is_causal)
        if isinstance(cu_seq_lens_k, dict) and cache is None:
            raise unsupported("continuous batching of a model that does not update the paged cache")
        if cache is not None:
            packed = cache.update(key, value, module.layer_idx, read_index, write_index)
            key, value = (states.transpose(0, 1)[None] for states in packed)
        key_bounds = cu_seq_lens_k[layer_type] if isinstance(cu_seq_lens_k, dict) else cu_seq_lens_k
        mask = _packed(query, key, cu_seq_lens_q, key_bounds, window, 0)
    else:
        mask = _implied(query, key, is_causal, sliding_window) if attention_mask is None else attention_mask
        if mask.shape != (query.shape[0], 1, query.shape[2], key.shape[2]) or key.shape[0] != query.shape[0]:
            raise unsupported(f"a mask of {list(mask.shape)} for query {list(query.shape)} and key {list(key.shape)}")
        if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
            mask = _split(mask, query, key, cu_seq_lens_q, cu_seq_lens_k)

    device = query.device
    # Under autocast, rope leaves the query and key in fp32.
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        query, key, value = (states.to(torch.get_autocast_dtype(device.type)) for states in (query, key, value))
    if mask.key_order is not None:
        order = mask.key_order.to(device)[:, None, :, None]
        key, value = key.take_along_dim(order, 2), value.take_along_dim(order, 2)
    key_cache, value_cache, row_stride = _as_caches(key, value)
    batch, heads, queries, head_size = query.shape
    tokens = query.transpose(1, 2).reshape(batch * queries, heads, head_size)
    # Continuous batching pads a graph's batch with rows that no sequence owns.
    allocate = query.new_empty if read_index is None else query.new_zeros
    results = [
        infernel.paged_attention(
            tokens,
            key_cache,
            value_cache,
            None,
            part.seq_lens.to(device),
            None if part.query_starts is None else part.query_starts.to(device),
            key_starts=(part.key_starts if batch == 1 else part.key_starts.add(part.rows, alpha=row_stride)).to(device),
            scale=scaling,
            window=part.window,
            lookahead=part.lookahead,
            softcap=softcap,
            sinks=None if sinks is None else sinks.flatten(),
            out=allocate(batch * queries, heads, value.shape[3]),
        )
        for part in mask.parts
    ]
    return sum(results[1:], results[0]).view(batch, queries, heads, value.shape[3]), None


def _as_caches(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, int]:
    """Views of both as packed keys, and the slots from one row of the batch to the next.

    A page for each row would be simpler. But a page's size is compiled in, and a dynamic cache grows at every step.
    """
    batch, heads, length, _ = key.shape
    if batch == 1 or all(states.stride(0) == length * states.stride(2) for states in (key, value)):
        return key.transpose(1, 2).flatten(0, 1)[:, None], value.transpose(1, 2).flatten(0, 1)[:, None], length

    def head_major(states: Tensor) -> Tensor:
        # The slots between one row's keys and the next's lie over its other heads, and belong to no sequence.
        size, slots = states.shape[3], ((batch - 1) * heads + 1) * length
        return states.contiguous().as_strided((slots, 1, heads, size), (size, size, length * size, 1))

    return head_major(key), head_major(value), heads * length


def _implied(query: Tensor, key: Tensor, is_causal: bool, sliding_window: int | None) -> Mask:
    """For a model that makes no mask, as most vision towers do."""
    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    if sliding_window is not None and keys > sliding_window:
        raise unsupported("a sliding_window without a mask")
    if is_causal and queries not in (1, keys):
        raise unsupported("is_causal without a mask, over more or fewer keys than queries")
    function = masking_utils.causal_mask_function if is_causal else masking_utils.bidirectional_mask_function
    return describe_mask(batch, queries, keys, keys - queries, mask_function=function, device=query.device)


def _split(mask: Mask, query: Tensor, key: Tensor, query_bounds: Any, key_bounds: Any) -> Mask:
    """A batch that the caller has packed, and described by `cu_seq_lens_q` and `cu_seq_lens_k`."""
    if not mask.is_splittable or query.shape[2] != key.shape[2]:
        raise unsupported("cu_seq_lens_q with an attention_mask, chunked attention or cached keys")
    if mask.shape[2] == 1:
        return mask
    split = _packed(query, key, query_bounds, key_bounds, mask.parts[0].window, mask.parts[0].lookahead)
    if query_bounds.shape != key_bounds.shape:
        raise unsupported("cu_seq_lens_q and cu_seq_lens_k that differ")
    covers = (query_bounds[0] == 0) & (query_bounds[-1] == query.shape[2]) & (query_bounds == key_bounds).all()
    covers &= (query_bounds.diff() >= 0).all()
    what = "cu_seq_lens_q and cu_seq_lens_k that differ, or do not rise from 0 to the number of tokens"
    refuse_unless(covers, what, not is_recording(query.device))
    return split


def _packed(
    query: Tensor, key: Tensor, query_bounds: Any, key_bounds: Any, window: int | None, lookahead: int | None
) -> Mask:
    if query.shape[0] != 1 or query_bounds is None or key_bounds is None:
        raise unsupported(
            "packed sequences without both cu_seq_lens_q and cu_seq_lens_k, or in a batch of several rows"
        )
    shape, starts = (1, 1, query.shape[2], key.shape[2]), key_bounds[:-1]
    return Mask(
        shape, (Sequences(query_bounds, torch.zeros_like(starts), starts, key_bounds.diff(), window, lookahead),)
    )


def _paged_layer(module: Any, is_causal: bool) -> tuple[str, int | None]:
    """A layer's type and window, by the paged cache's own rule: not every model passes its window along."""
    window, types = getattr(module.config, "sliding_window", None), getattr(module.config, "layer_types", None)
    layer_type = types[module.layer_idx] if types else "full_attention" if window is None else "sliding_attention"
    if not is_causal or layer_type not in ("full_attention", "sliding_attention"):
        raise unsupported(f"continuous batching of {layer_type if is_causal else 'bidirectional'} layers")
    return layer_type, window if layer_type == "sliding_attention" else None
