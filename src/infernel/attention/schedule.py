"""One work list for all the layers of a step."""

from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from infernel.runtime.backend import forced_backend
from infernel.runtime.fingerprint import fingerprint
from infernel.runtime.mode import current_mode
from infernel.runtime.tracing import is_traced

# A list takes 16 int32s for each work tile, and this many more for splits. A call that needs more keeps its own.
_FIELDS, _SPARE_TILES = 16, 4096


class AttentionSchedule:
    """Lets the layers of one step share attention's division of the batch, which saves each a launch.

    Make a new one for every step, also inside a CUDA graph, and pass it to every layer's `paged_attention` or
    `mla_attention`, on one stream. The first call of each kind makes the schedule. It holds only while the lengths and
    starts keep their values.
    """

    def __init__(self) -> None:
        self._lists: dict[Any, Tensor] = {}
        # A key has only their addresses, which must not pass to other lengths.
        self._lengths: list[Tensor | None] = []

    def _run(self, run: Any, arguments: tuple[Any, ...], lengths: tuple[Tensor | None, ...]) -> None:
        """`lengths` are `seq_lens`, `query_starts` and `key_starts`."""
        mode, numbers = current_mode(), list[int]()
        # Calls that look alike have the same plan, and so read the list alike.
        form = fingerprint(arguments, repeat(False), numbers, []) if not is_traced() else None
        query, seq_lens = arguments[0], lengths[0]
        if form is None or not isinstance(query, Tensor) or query.ndim != 3 or not isinstance(seq_lens, Tensor):
            return run(*arguments, None, False)
        key = form, *numbers, *(x.data_ptr() for x in lengths if isinstance(x, Tensor)), mode, forced_backend.get()
        if (work_list := self._lists.get(key)) is not None:
            return run(*arguments, work_list, True)
        tiles = (query.shape[0] // 32 + seq_lens.numel()) * query.shape[1] + _SPARE_TILES
        run(*arguments, work_list := query.new_empty(tiles * _FIELDS, dtype=torch.int32), False)
        self._lists[key] = work_list
        self._lengths += lengths


def run_scheduled(
    schedule: AttentionSchedule | None,
    run: Any,
    arguments: tuple[Any, ...],
    lengths: tuple[Tensor | None, ...],
    may_list: bool = True,
) -> None:
    """`run` is an op whose last two arguments are a work list and whether it has been made."""
    if schedule is not None and not isinstance(schedule, AttentionSchedule):
        raise TypeError(f"schedule must be AttentionSchedule or None, got {type(schedule).__name__}")
    if schedule is not None and may_list:
        schedule._run(run, arguments, lengths)
    else:
        run(*arguments, None, False)
