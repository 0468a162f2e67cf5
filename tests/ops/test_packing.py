"""Each format against worked examples, and against its index formula written out element by element."""

import pytest
import torch

from infernel.quant import packing


def codes_of(bits, *shape):
    return torch.randint(2**bits, shape, generator=torch.Generator().manual_seed(bits), dtype=torch.uint8)


def hex_words(words):
    return " ".join(f"{word & 0xFFFFFFFF:08X}" for word in words.flatten().tolist())


@pytest.mark.parametrize(
    ("bits", "count", "plain", "shuffled"),
    [
        (2, 16, "E4E4E4E4", "DDDD8888"),
        (3, 32, "88FAC688 C688FAC6 FAC688FA", "9F590D10 B3EBA1A2 D67DC434"),
        (4, 8, "76543210", "75316420"),
        (8, 4, "03020100", "03020100"),
    ],
)
def test_gptq_words(bits, count, plain, shuffled):
    words = packing.pack_gptq(torch.arange(count)[:, None] % 2**bits, bits)
    assert hex_words(words) == plain
    assert hex_words(packing.shuffle_gptq(words, bits)) == shuffled


def test_the_shuffle_permutes_rows():
    words = torch.tensor([[0x76543210]], dtype=torch.int32)
    assert hex_words(packing.shuffle_gptq(words, 4, torch.tensor([1, 2, 5, 7, 0, 3, 4, 6]))) == "63724051"


@pytest.mark.parametrize("bits", packing.GPTQ_BITS)
def test_a_gptq_column_is_one_bit_stream(bits):
    codes = codes_of(bits, 96, 5)
    for column, words in zip(codes.T.tolist(), packing.pack_gptq(codes, bits).T.contiguous(), strict=True):
        stream = int.from_bytes(words.numpy().tobytes(), "little")
        assert stream == sum(code << bits * index for index, code in enumerate(column))
    for shuffled in False, True:
        words = packing.pack_gptq(codes, bits, shuffled=shuffled)
        assert torch.equal(packing.unpack_gptq(words, bits, shuffled=shuffled), codes)


def test_awq_puts_even_columns_in_the_low_half():
    codes = codes_of(4, 7, 24)
    words, n = packing.pack_awq(codes), torch.arange(24)
    assert torch.equal(words[:, n // 8] >> 4 * (n % 8 // 2) + 16 * (n % 2) & 15, codes.long())
    assert torch.equal(packing.unpack_awq(words), codes)


def test_qserve_tiles():
    codes = codes_of(4, 64, 96)
    packed, n, k = packing.pack_qserve(codes), torch.arange(64)[:, None], torch.arange(96)
    within = 64 * (n % 8) + 16 * (k % 16 // 4) + 8 * (k % 32 // 16) + 4 * (n % 16 // 8) + k % 4
    stored = packed.flatten()[512 * (n // 32 * 3 + k // 32) + within]
    assert torch.equal(stored >> 4 * (n % 32 // 16) & 15, codes.long())
    assert torch.equal(packing.unpack_qserve(packed), codes)


def test_qserve_group_order():
    values, n = codes_of(8, 3, 64), torch.arange(64)
    packed = packing.pack_qserve_groups(values)
    assert torch.equal(packed[:, 32 * (n // 32) + 4 * (n % 8) + n % 32 // 8], values)
    assert torch.equal(packing.unpack_qserve_groups(packed), values)


def test_nvfp4_codes_and_swizzle():
    codes = torch.tensor([[7, 12, 2, 0]], dtype=torch.uint8)
    assert packing.pack_nvfp4(codes).tolist() == [[0xC7, 0x02]]
    assert torch.equal(packing.unpack_nvfp4(packing.pack_nvfp4(codes)), codes)
    scales = codes_of(6, 150, 5) + 1
    swizzled = packing.swizzle_scales(scales.view(torch.float8_e4m3fn))
    r, c = torch.arange(150)[:, None], torch.arange(5)
    places = r // 128 * 1024 + c // 4 * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    expected = torch.zeros(256 * 8, dtype=torch.uint8).index_put_((places,), scales)
    assert torch.equal(swizzled.view(torch.uint8), expected.view(256, 8))
    assert torch.equal(packing.unswizzle_scales(swizzled, 150, 5).view(torch.uint8), scales)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: packing.pack_gptq(codes_of(4, 8, 2), 5), "bits must be 2, 3, 4 or 8"),
        (lambda: packing.pack_gptq(codes_of(3, 48, 2), 3), "codes must have a multiple of 32 rows"),
        (lambda: packing.pack_gptq(codes_of(8, 8, 2)), "codes must be from 0 to 15"),
        (lambda: packing.pack_awq(codes_of(4, 8, 12)), "codes must have a multiple of 8 columns"),
        (lambda: packing.pack_qserve(codes_of(4, 32, 48)), "codes must have a multiple of 32 columns"),
        (lambda: packing.shuffle_gptq(torch.zeros(1, 1).int(), 4, torch.arange(8) - 1), "permutation must hold rows"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
