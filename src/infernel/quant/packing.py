"""Packs integer codes into the checkpoint formats, and unpacks them. Plain PyTorch, for use while loading a model."""

import torch
import torch.nn.functional as F
from torch import Tensor

from infernel.runtime.checks import INDICES, check_tensor, require, require_integer, require_tensor
from infernel.runtime.plan import ceil_div

__all__ = [
    "pack_awq",
    "pack_gptq",
    "pack_nvfp4",
    "pack_qserve",
    "pack_qserve_groups",
    "shuffle_gptq",
    "swizzle_scales",
    "unpack_awq",
    "unpack_gptq",
    "unpack_nvfp4",
    "unpack_qserve",
    "unpack_qserve_groups",
    "unswizzle_scales",
]

GPTQ_BITS = (2, 3, 4, 8)
BYTES = (torch.uint8, torch.int8)
_INTEGERS = (*BYTES, torch.int16, *INDICES)
# NVFP4's block scales are stored in tiles of this many rows and columns.
SWIZZLE_ROWS, SWIZZLE_COLUMNS = 128, 4
# QServe's weights are stored in square tiles with this side.
QSERVE_TILE = 32


def pack_gptq(codes: Tensor, bits: int = 4, *, shuffled: bool = False) -> Tensor:
    """Codes `[K, N]` to int32 `[K * bits / 32, N]`. Zero points are packed along N: `pack_gptq(zeros.T, bits).T`."""
    check_bits(bits)
    run = 32 if bits == 3 else 32 // bits
    _check_codes(codes, bits, (run, 1))
    runs = codes.int().unflatten(0, (len(codes) // run, run))
    words = runs.new_zeros(len(runs), run * bits // 32, codes.shape[1])
    for place, low, mask in _fields(bits, shuffled, codes.device):
        words.index_add_(1, place // 32, (runs >> low & mask) << place[:, None] % 32)
    return words.flatten(0, 1)


def unpack_gptq(words: Tensor, bits: int = 4, *, shuffled: bool = False) -> Tensor:
    """The inverse of `pack_gptq`, as uint8."""
    check_bits(bits)
    run = 3 if bits == 3 else 1
    _check_matrix("words", words, torch.int32, (run, 1))
    runs = words.unflatten(0, (len(words) // run, run))
    parts = [
        (runs[:, place // 32] >> place[:, None] % 32).to(torch.uint8).bitwise_and_(mask) << low
        for place, low, mask in _fields(bits, shuffled, words.device)
    ]
    return sum(parts[1:], parts[0]).flatten(0, 1)


def shuffle_gptq(words: Tensor, bits: int = 4, permutation: Tensor | None = None) -> Tensor:
    """A checkpoint's packed weight in the shuffled layout. Its row `j` holds the checkpoint's row `permutation[j]`."""
    codes = unpack_gptq(words, bits)
    if permutation is not None:
        require_tensor("permutation", permutation)
        check_tensor("permutation", permutation, INDICES, [len(codes)])
        outside = (permutation < 0) | (permutation >= len(codes))
        require(not outside.any(), "permutation", f"hold rows from 0 to {len(codes) - 1}", "others")
        is_whole = len(permutation.unique()) == len(codes)
        require(is_whole, "permutation", "hold each row once, as the argsort of the rows' groups does", "repeats")
        codes = codes[permutation]
    return pack_gptq(codes, bits, shuffled=True)


def pack_awq(codes: Tensor) -> Tensor:
    """4-bit codes or zero points `[rows, N]` to int32 `[rows, N / 8]`."""
    _check_codes(codes, 4, (1, 8))
    return pack_gptq(codes.T, shuffled=True).T.contiguous()


def unpack_awq(words: Tensor) -> Tensor:
    """The inverse of `pack_awq`, as uint8."""
    _check_matrix("words", words, torch.int32, (1, 1))
    return unpack_gptq(words.T, shuffled=True).T.contiguous()


def pack_qserve(codes: Tensor) -> Tensor:
    """4-bit codes `[N, K]` to int8 `[N, K / 2]`, in QServe's tiles."""
    _check_codes(codes, 4, (QSERVE_TILE, QSERVE_TILE))
    rows, width = codes.shape
    tiles = codes.to(torch.uint8).reshape(rows // 32, 2, 2, 8, width // 32, 2, 4, 4)
    low, high = tiles.permute(1, 0, 4, 3, 6, 5, 2, 7)
    return (low | high << 4).reshape(rows, width // 2).view(torch.int8)


def unpack_qserve(packed: Tensor) -> Tensor:
    """The inverse of `pack_qserve`, as uint8."""
    _check_matrix("packed", packed, BYTES, (QSERVE_TILE, QSERVE_TILE // 2))
    rows, width = len(packed), 2 * packed.shape[1]
    tiles = packed.view(torch.uint8).reshape(rows // 32, width // 32, 8, 4, 2, 2, 4)
    return torch.stack([tiles & 15, tiles >> 4]).permute(1, 0, 6, 3, 2, 5, 4, 7).reshape(rows, width)


def pack_qserve_groups(values: Tensor) -> Tensor:
    """Puts the columns of QServe's int8 `[groups, N]` scales or zeros into their stored order."""
    _check_matrix("values", values, BYTES, (1, QSERVE_TILE))
    return values.unflatten(1, (values.shape[1] // 32, 4, 8)).mT.flatten(1)


def unpack_qserve_groups(packed: Tensor) -> Tensor:
    """The inverse of `pack_qserve_groups`."""
    _check_matrix("packed", packed, BYTES, (1, QSERVE_TILE))
    return packed.unflatten(1, (packed.shape[1] // 32, 8, 4)).mT.flatten(1)


def pack_nvfp4(codes: Tensor) -> Tensor:
    """E2M1 codes `[rows, K]` to uint8 `[rows, K / 2]`, with the even columns in the low halves."""
    _check_codes(codes, 4, (1, 2))
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)


def unpack_nvfp4(packed: Tensor) -> Tensor:
    """The inverse of `pack_nvfp4`, as uint8."""
    _check_matrix("packed", packed, torch.uint8, (1, 1))
    return torch.stack([packed & 15, packed >> 4], 2).flatten(1)


def swizzle_scales(scales: Tensor) -> Tensor:
    """NVFP4's e4m3 block scales `[rows, K / 16]`, padded with zeros and put into tiles."""
    _check_matrix("scales", scales, torch.float8_e4m3fn, (1, 1))
    rows, columns = swizzled_shape(*scales.shape)
    padded = F.pad(scales.view(torch.uint8), (0, columns - scales.shape[1], 0, rows - len(scales)))
    tiles = padded.reshape(rows // 128, 4, 32, columns // 4, 4).transpose(1, 3)
    return tiles.reshape(rows, columns).view(scales.dtype)


def unswizzle_scales(swizzled: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `swizzle_scales`, for scales that were `[rows, columns]`."""
    require_tensor("swizzled", swizzled)
    for name, size in ("rows", rows), ("columns", columns):
        require_integer(name, size)
        require(size >= 0, name, "be 0 or more", size)
    height, width = swizzled_shape(rows, columns)
    check_tensor("swizzled", swizzled, torch.float8_e4m3fn, [height, width])
    tiles = swizzled.reshape(height // 128, width // 4, 32, 4, 4).transpose(1, 3)
    return tiles.reshape(height, width)[:rows, :columns]


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    return ceil_div(rows, SWIZZLE_ROWS) * SWIZZLE_ROWS, ceil_div(columns, SWIZZLE_COLUMNS) * SWIZZLE_COLUMNS


def check_bits(bits: int) -> None:
    require_integer("bits", bits)
    require(bits in GPTQ_BITS, "bits", "be 2, 3, 4 or 8", bits)


def check_tiled(name: str, tensor: Tensor) -> None:
    """For a buffer whose shape gives only its size, and which kernels read in 32-bit words."""
    if not tensor.is_contiguous() or tensor.data_ptr() % 4:
        got = f"strides {tensor.stride()} at storage offset {tensor.storage_offset()}"
        raise ValueError(f"{name} must be contiguous and aligned to 4 bytes, got {got}")


def _fields(bits: int, shuffled: bool, device: torch.device) -> list[tuple[Tensor, int, int]]:
    """For each part of a code: its bit position for every item of a run of words, its lowest bit, and its mask."""
    item = torch.arange(32 if bits == 3 else 32 // bits, dtype=torch.int32, device=device)
    half = 16 * (item % 2)
    if bits != 3:
        return [(bits * (item // 2) + half if shuffled and bits != 8 else bits * item, 0, 2**bits - 1)]
    # Some 3-bit codes straddle words, so these go a bit at a time.
    if not shuffled:
        return [(3 * item + bit, bit, 1) for bit in range(3)]
    start = 32 * (item // 10) + 3 * (item % 10 // 2)
    return [(torch.where(item < 30, start + bit, 32 * bit + 15) + half, bit, 1) for bit in range(3)]


def _check_matrix(
    name: str, tensor: Tensor, dtypes: torch.dtype | tuple[torch.dtype, ...], multiples: tuple[int, int]
) -> None:
    require_tensor(name, tensor)
    check_tensor(name, tensor, dtypes, ["rows", "columns"])
    for size, multiple, noun in zip(tensor.shape, multiples, ("rows", "columns"), strict=True):
        require(size % multiple == 0, name, f"have a multiple of {multiple} {noun}", size)


def _check_codes(codes: Tensor, bits: int, multiples: tuple[int, int]) -> None:
    _check_matrix("codes", codes, _INTEGERS, multiples)
    low, high = map(int, codes.aminmax()) if codes.numel() else (0, 0)
    require(low >= 0 and high < 2**bits, "codes", f"be from 0 to {2**bits - 1}", f"{low} to {high}")
