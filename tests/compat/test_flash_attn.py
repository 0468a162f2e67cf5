import math
import sys
from itertools import accumulate, pairwise

import pytest
import torch

from infernel.compat.sgl_kernel.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache, is_fa3_supported
from infernel.testing.inputs import Inputs


def dense(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0):
    """One sequence's output and head-major log-sum-exp."""
    k, v = (tensor.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q.double(), k) * q.shape[2] ** -0.5
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    left, right = (999 if side < 0 else side for side in window_size)
    seen = torch.ones_like(logits, dtype=torch.bool).tril(len(k) - len(q) + (0 if causal else right))
    logits = logits.masked_fill(~seen.triu(len(k) - len(q) - left), -torch.inf)
    return torch.einsum("hqk,khd->qhd", logits.softmax(-1).nan_to_num(), v).float(), logits.logsumexp(-1).float()


@pytest.mark.parametrize("options", [{}, {"causal": True, "softcap": 2.0}, {"window_size": (7, 3)}])
def test_varlen(options, device):
    inputs = Inputs(device, torch.float32)
    rows, keys = [0, *accumulate([20, 0, 9, 3, 2])], [0, *accumulate([45, 6, 4, 150, 0])]
    q, k, v = inputs.normal(rows[-1], 2, 24), inputs.normal(keys[-1], 1, 24), inputs.normal(keys[-1], 1, 16)
    starts = inputs.tensor(rows), inputs.tensor(keys)
    out, lse, *_ = flash_attn_varlen_func(q, k, v, *starts, 20, 150, return_softmax_lse=True, **options)
    for (a, b), (c, d) in zip(pairwise(rows), pairwise(keys), strict=True):
        torch.testing.assert_close((out[a:b], lse[:, a:b]), dense(q[a:b], k[c:d], v[c:d], **options))


def test_varlen_in_fp8_with_used_lengths(device):
    inputs = Inputs(device, torch.float8_e4m3fn)
    q, k, v = inputs.normal(12, 4, 32), inputs.normal(60, 2, 32), inputs.normal(60, 2, 32)
    descales = {f"{name}_descale": inputs.normal(2, 2, std=0.4, dtype=torch.float32).exp() for name in "qkv"}
    starts, used = (
        (inputs.tensor([0, 7, 12]), inputs.tensor([0, 40, 60])),
        (inputs.tensor([4, 5]), inputs.tensor([33, 9])),
    )
    out = flash_attn_varlen_func(q, k, v, *starts, 7, 40, *used, causal=True, **descales)
    assert out.dtype == torch.bfloat16
    assert not out[4:7].any()
    for sequence, (rows, keys) in enumerate([(slice(0, 4), slice(0, 33)), (slice(7, 12), slice(40, 49))]):
        scaled = (
            tensor.float() * descale[sequence].repeat_interleave(tensor.shape[1] // 2)[:, None]
            for tensor, descale in zip((q[rows], k[keys], v[keys]), descales.values(), strict=True)
        )
        torch.testing.assert_close(out[rows].float(), dense(*scaled, causal=True)[0], atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mla", [False, True])
def test_a_paged_cache_as_sglang_passes_it(causal, mla, device):
    inputs = Inputs(device, torch.float32)
    cache, query = inputs.normal(80, 1, 1, 48), inputs.normal(5, 3, 48)
    table, starts = inputs.permutation(80, torch.int32).view(2, 40), inputs.tensor([0, 3, 5])
    q, k_cache, qv = (query[..., 32:], cache[..., 32:], query[..., :32]) if mla else (query, cache, None)
    options = {"page_table": table, "cu_seqlens_q": starts, "cu_seqlens_k_new": starts, "return_softmax_lse": True}
    out, lse, *_ = flash_attn_with_kvcache(
        q, k_cache, cache[..., :32], qv=qv, cache_seqlens=inputs.tensor([37, 8]), causal=causal, **options
    )
    for rows, pages in (slice(0, 3), table[0, :37]), (slice(3, 5), table[1, :8]):
        keys = cache[pages, 0]
        torch.testing.assert_close((out[rows], lse[:, rows]), dense(query[rows], keys, keys[..., :32], causal))


def rotate(x, angles):
    pairs = torch.view_as_complex(x[..., :8].unflatten(-1, (4, 2)).contiguous()) * torch.exp(1j * angles)[:, None]
    return torch.cat([torch.view_as_real(pairs).flatten(-2), x[..., 8:]], -1)


@pytest.mark.parametrize(("causal", "new"), [(False, 3), (True, 3), (True, 1)])
def test_appending_to_a_batched_cache(causal, new, device):
    inputs = Inputs(device, torch.float32)
    caches, angles = inputs.normal(2, 3, 50, 2, 16), inputs.normal(50, 4)
    q, k, v = (inputs.normal(2, new, heads, 16) for heads in (4, 2, 2))
    expected, sequences = caches.clone(), [(2, 5, 41), (0, 0, 7)]
    rows, pads, lengths = map(inputs.tensor, zip(*sequences, strict=True))
    out, lse, *_ = flash_attn_with_kvcache(
        q, *caches, k, v, None, angles.cos(), angles.sin(), lengths, rows, pads, causal=causal, return_softmax_lse=True
    )
    for index, (row, pad, length) in enumerate(sequences):
        added = slice(length, length + new)
        expected[0, row, added], expected[1, row, added] = rotate(k[index], angles[added]), v[index]
        query = rotate(q[index], angles[added] if causal else angles[length : length + 1])
        torch.testing.assert_close((out[index], lse[index]), dense(query, *expected[:, row, pad : added.stop], causal))
    torch.testing.assert_close(caches, expected)
    assert lengths.tolist() == [41, 7]


@pytest.mark.parametrize("length", [None, 11])
def test_one_length_for_all(length):
    inputs = Inputs("cpu", torch.float32)
    q, caches = inputs.normal(2, 1, 2, 16), inputs.normal(2, 2, 20, 1, 16)
    out = flash_attn_with_kvcache(q, *caches, cache_seqlens=length)
    torch.testing.assert_close(out[1], dense(q[1], *caches[:, 1, :length])[0])


def test_every_device_is_supported():
    assert is_fa3_supported()


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"k_descale": torch.ones(2, 1)}, ValueError, "k_descale"),
        ({"k": torch.ones(2, 1, 1, 16)}, ValueError, "v must"),
        ({"k": torch.ones(3, 1, 1, 16), "v": torch.ones(3, 1, 1, 16)}, ValueError, "k must"),
        ({"rotary_cos": torch.ones(9, 4), "rotary_sin": torch.ones(9, 4)}, ValueError, "rotary_cos"),
        ({"qv": torch.ones(2, 1, 2, 16), "window_size": (4, 0)}, NotImplementedError, "window_size"),
    ],
)
def test_what_cannot_be_honoured_raises(options, error, named):
    with pytest.raises(error, match=named):
        flash_attn_with_kvcache(torch.ones(2, 1, 2, 16), *torch.ones(2, 2, 20, 1, 16), **options)


@pytest.mark.parametrize("most", [sys.maxsize, 2**31 - 1, math.inf])
def test_an_unlimited_window_and_softcap_are_none(most):
    def attend(**options):
        inputs = Inputs("cpu", torch.float32)
        q, k, v, caches = *inputs.normal(3, 2, 3, 1, 16), inputs.normal(2, 2, 20, 1, 16)
        cos, sin = inputs.normal(2, 20, 8)
        return flash_attn_with_kvcache(q, *caches, k, v, None, cos, sin, 9, **options)

    assert torch.equal(attend(window_size=(most, most), softcap=math.inf), attend())
    assert torch.equal(attend(window_size=(most, 0)), attend(causal=True))
