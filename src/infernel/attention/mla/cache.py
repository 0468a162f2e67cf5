"""Writing and gathering an MLA cache: `[blocks, page_size, latent_size + rope_size]`, with the latent part first."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from infernel.cache.bounds import slot_bounds, table_bounds
from infernel.quant.fp8 import decode_fp8, encode_fp8
from infernel.runtime.bounds import Bound, Bounds, ascending
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, FP8, INDICES, check_scale, check_tensor, require
from infernel.runtime.op import define_op


def write_mla_cache(
    latent: Tensor,
    rope_key: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    cache_scale: Tensor | float = 1.0,
    slot_scales: Tensor | None = None,
    latent_scales: Tensor | None = None,
    rope_scales: Tensor | None = None,
) -> None:
    """Stores token `t` at offset `slots[t] % page_size` of block `slots[t] // page_size`.

    Args:
        latent: `[tokens, latent_size]`, fp16, bf16, fp32 or int8. Rows past the last slot are ignored.
        rope_key: `[tokens, rope_size]` in the same dtype.
        cache: `[blocks, page_size, latent_size + rope_size]` in that dtype too. For floats it may be fp8, which is
            encoded as by `convert_fp8`.
        slots: `[tokens]`, int32 or int64. A token whose slot is negative or lies past the cache is skipped.
        cache_scale: For an fp8 cache only: a number, or a one-element tensor that the kernel reads.
        slot_scales: For an int8 cache only: fp32 `[blocks, page_size, 2]`, which receives the next two.
        latent_scales: fp32 `[tokens]`: what each row of `latent` must be multiplied by.
        rope_scales: Likewise for `rope_key`.
    """
    _run_write(latent, rope_key, cache, slots, cache_scale, slot_scales, latent_scales, rope_scales)


def gather_mla_cache(
    cache: Tensor,
    block_table: Tensor,
    row_starts: Tensor,
    out: Tensor,
    *,
    key_starts: Tensor | None = None,
    cache_scale: Tensor | float = 1.0,
    slot_scales: Tensor | None = None,
    latent_size: int | None = None,
) -> None:
    """Packs each sequence's cached rows into `out`, for a prefill that expands them into keys and values.

        out[row_starts[s] + i] = the row at position key_starts[s] + i of sequence s

    Rows that no sequence owns are not written, and nor are those whose position lies outside the table or whose
    block lies outside the cache.

    Args:
        cache: `[blocks, page_size, width]`, in any real dtype.
        block_table: `[sequences, max_blocks]`, int32 or int64.
        row_starts: `[sequences + 1]`, int32 or int64, ascending.
        out: `[rows, width]`. In the cache's dtype it gets the same bits. In fp16, bf16 or fp32 it gets an fp8 or
            int8 cache's values, scaled in fp32 and rounded once.
        key_starts: `[sequences]`, int32 or int64. Zeros by default.
        cache_scale: To decode fp8: a number, or a one-element tensor that the kernel reads.
        slot_scales: To decode int8: fp32 `[blocks, page_size, 2]`.
        latent_size: To decode int8: how many columns take the first of those scales.
    """
    _run_gather(cache, block_table, row_starts, out, key_starts, cache_scale, slot_scales, latent_size)


def check_cache(cache: Tensor, dtypes: tuple[torch.dtype, ...] | None, width: int | str) -> None:
    check_tensor("cache", cache, dtypes, ["blocks", "page_size", width])
    require(all(cache.shape[1:]), "cache", "have pages that are not empty", list(cache.shape))


def check_int8_scales(name: str, scales: Tensor | None, is_int8: bool, shape: list[int | str]) -> None:
    """Scales that int8 codes need, and that nothing else may have."""
    got = "None" if scales is None else "a tensor"
    require((scales is not None) == is_int8, name, "be given for int8 codes, and only for them", got)
    check_tensor(name, scales, torch.float32, shape)


def look_up(cache: Tensor, block_table: Tensor, sequence: Tensor, position: Tensor) -> Tensor:
    """The slots of some positions, or -1 for those outside the table or the cache."""
    blocks, page_size, _ = cache.shape
    listed = (position >= 0) & (position < block_table.shape[1] * page_size)
    block = torch.full_like(position, -1, dtype=torch.int64)
    block[listed] = block_table[sequence[listed], position[listed] // page_size].long()
    return torch.where((block >= 0) & (block < blocks), block * page_size + position % page_size, -1)


def read_slots(cache: Tensor, slots: Tensor) -> Tensor:
    where = slots // cache.shape[1], slots % cache.shape[1]
    return cache.view(torch.uint8)[where].view(cache.dtype) if cache.dtype in FP8 else cache[where]


def decode_rows(
    rows: Tensor, slots: Tensor, cache_scale: Tensor | float, slot_scales: Tensor | None, latent_size: int | None
) -> Tensor:
    if slot_scales is None:
        return decode_fp8(rows, cache_scale) if rows.dtype in FP8 else rows
    scales = read_slots(slot_scales, slots)
    return torch.cat([rows[..., :latent_size] * scales[..., :1], rows[..., latent_size:] * scales[..., 1:]], -1)


@dataclass
class WriteMlaCache(Call):
    latent: Tensor
    rope_key: Tensor
    cache: Tensor
    slots: Tensor
    cache_scale: Tensor | float
    slot_scales: Tensor | None = None
    latent_scales: Tensor | None = None
    rope_scales: Tensor | None = None

    variants = ("infernel.attention.mla.write_kernel:PORTABLE",)
    writes = ("cache", "slot_scales")

    def is_empty(self) -> bool:
        return not self.slots.shape[0]

    def check(self) -> None:
        check_tensor("latent", self.latent, (*FLOATS, torch.int8), ["tokens", "latent_size"])
        (tokens, latent_size), dtype = self.latent.shape, self.latent.dtype
        check_tensor("rope_key", self.rope_key, dtype, [tokens, "rope_size"])
        is_int8 = dtype == torch.int8
        check_cache(self.cache, (dtype,) if is_int8 else (dtype, *FP8), latent_size + self.rope_key.shape[1])
        check_tensor("slots", self.slots, INDICES, ["tokens"])
        require(tokens >= self.slots.shape[0], "latent", f"have a row for each of {self.slots.shape[0]} slots", tokens)
        check_scale("cache_scale", self.cache_scale)
        check_int8_scales("slot_scales", self.slot_scales, is_int8, [*self.cache.shape[:2], 2])
        check_int8_scales("latent_scales", self.latent_scales, is_int8, [tokens])
        check_int8_scales("rope_scales", self.rope_scales, is_int8, [tokens])

    def bounds(self) -> Bounds:
        return slot_bounds(self.slots, self.cache.shape[:2].numel())

    def reference(self, precision: torch.dtype) -> None:
        blocks, page_size, _ = self.cache.shape
        stored = ((self.slots >= 0) & (self.slots < blocks * page_size)).nonzero().view(-1)
        where = self.slots[stored] // page_size, self.slots[stored] % page_size
        rows = torch.cat([self.latent[stored], self.rope_key[stored]], 1)
        if self.cache.dtype in FP8:
            self.cache.view(torch.uint8)[where] = encode_fp8(rows, self.cache_scale, self.cache.dtype).view(torch.uint8)
        else:
            self.cache[where] = rows
        for part, scales in enumerate((self.latent_scales, self.rope_scales)):
            if self.slot_scales is not None and scales is not None:
                self.slot_scales[..., part][where] = scales[stored]


@dataclass(kw_only=True)
class WriteLastTokens(WriteMlaCache):
    """A step for other ops. `slots` holds sequence lengths instead, and each token is the last of its sequence."""

    block_table: Tensor

    def reference(self, precision: torch.dtype) -> None:
        sequence = torch.arange(self.slots.shape[0], device=self.slots.device)
        slots = look_up(self.cache, self.block_table, sequence, self.slots - 1)
        WriteMlaCache.reference(replace(self, slots=slots), precision)


@dataclass
class GatherMlaCache(Call):
    cache: Tensor
    block_table: Tensor
    row_starts: Tensor
    out: Tensor
    key_starts: Tensor | None
    cache_scale: Tensor | float
    slot_scales: Tensor | None
    latent_size: int | None

    variants = ("infernel.attention.mla.gather_kernel:PORTABLE",)
    writes = ("out",)

    @property
    def decodes(self) -> bool:
        return self.out.dtype != self.cache.dtype

    def is_empty(self) -> bool:
        return not self.out.shape[0] or not self.block_table.shape[0]

    def check(self) -> None:
        check_cache(self.cache, None, "width")
        dtype, width = self.cache.dtype, self.cache.shape[2]
        require(not dtype.is_complex, "cache", "have a real dtype", dtype)
        check_tensor("out", self.out, (dtype, *FLOATS) if dtype in (*FP8, torch.int8) else dtype, ["rows", width])
        check_tensor("block_table", self.block_table, INDICES, ["sequences", "max_blocks"])
        check_tensor("row_starts", self.row_starts, INDICES, [self.block_table.shape[0] + 1])
        check_tensor("key_starts", self.key_starts, INDICES, [self.block_table.shape[0]])
        check_scale("cache_scale", self.cache_scale)
        is_int8 = self.decodes and dtype == torch.int8
        check_int8_scales("slot_scales", self.slot_scales, is_int8, [*self.cache.shape[:2], 2])
        is_split = self.latent_size is not None and 0 <= self.latent_size <= width
        require(is_split or not is_int8, "latent_size", f"be from 0 to {width} to decode int8", self.latent_size)

    def bounds(self) -> Bounds:
        yield from ascending("row_starts", self.row_starts, self.out.shape[0], "out")
        (blocks, page_size, _), counts = self.cache.shape, self.row_starts.long().diff()
        room, reason = self.block_table.shape[1] * page_size, "the block table has room for no more"
        yield Bound("row_starts", self.row_starts, 0, self.row_starts.long().roll(1) + room, reason)
        yield Bound("key_starts", self.key_starts, 0, room - counts, reason, counts > 0)
        start = torch.zeros_like(counts) if self.key_starts is None else self.key_starts
        yield from table_bounds(self.block_table, start, start + counts, blocks, page_size)

    def reference(self, precision: torch.dtype) -> None:
        starts, row = self.row_starts.long().contiguous(), torch.arange(self.out.shape[0], device=self.out.device)
        row = row[(row >= starts[0]) & (row < starts[-1])]
        sequence = torch.searchsorted(starts, row, right=True) - 1
        position = row - starts[sequence] + (0 if self.key_starts is None else self.key_starts[sequence])
        slots = look_up(self.cache, self.block_table, sequence, position)
        row, slots = row[slots >= 0], slots[slots >= 0]
        rows = read_slots(self.cache, slots)
        if self.decodes:
            rows = decode_rows(rows, slots, self.cache_scale, self.slot_scales, self.latent_size).to(self.out.dtype)
        bits = torch.uint8 if rows.dtype in FP8 else rows.dtype
        self.out.view(bits)[row] = rows.view(bits)


_run_write = define_op("write_mla_cache", WriteMlaCache)
_run_gather = define_op("gather_mla_cache", GatherMlaCache)
