"""Offsets past 32 bits, and more tokens than a grid's second axis takes."""

import pytest
import torch

import infernel
from infernel.testing.inputs import Inputs

pytestmark = pytest.mark.gpu


def test_a_block_past_2_to_the_31_elements():
    inputs, far = Inputs("cuda", torch.bfloat16), 131072
    caches = torch.empty(far + 2, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    key_cache, value_cache = caches[:-1], caches[1:]
    query, (key, value) = inputs.normal(1, 32, 128), inputs.normal(2, 13, 8, 128)
    results = []
    for block in 0, far:
        slots = torch.arange(13, device="cuda") + 16 * block
        infernel.write_cache(key, value, key_cache, value_cache, slots.int())
        assert torch.equal(key_cache[block, :13], key)
        results.append(
            infernel.paged_attention(query, key_cache, value_cache, inputs.tensor([[block]]), inputs.tensor([13]))
        )
    assert torch.equal(*results)
    infernel.copy_blocks([caches], [caches], inputs.tensor([far + 1]), inputs.tensor([5]))
    assert torch.equal(caches[5, :13], value)


@pytest.mark.parametrize("page_size", [16, 128])
def test_a_prefill_past_2_to_the_31_elements(page_size):
    inputs, far, pages = Inputs("cuda", torch.bfloat16), 2**21 // page_size, 384 // page_size
    cache = torch.empty(far + pages, page_size, 8, 128, dtype=torch.bfloat16, device="cuda")
    cache[:pages] = cache[far:] = inputs.normal(pages, page_size, 8, 128)
    query, table = inputs.normal(40, 32, 128), inputs.tensor([[*range(pages)]])
    batch = inputs.tensor([300]), inputs.tensor([0, 40])
    near, distant = (infernel.paged_attention(query, cache, cache, table + first, *batch) for first in (0, far))
    assert torch.equal(near, distant)


def test_more_than_65535_short_sequences():
    inputs, count = Inputs("cuda", torch.bfloat16), 65600
    query, key, value = inputs.normal(3, 2 * count, 1, 32)
    out = infernel.varlen_attention(query, key, value, torch.arange(0, 2 * count + 1, 2, device="cuda"))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.view(count, 2, 32).float() for x in (query, key, value))
    )
    torch.testing.assert_close(out.view_as(expected).float(), expected, atol=1.6e-2, rtol=1.6e-2)


def test_the_last_of_65537_wide_rows():
    x = torch.empty(65537, 34816, dtype=torch.bfloat16, device="cuda").normal_()
    weight, alone = torch.randn(34816, device="cuda"), x[-1:].clone()
    assert torch.equal(infernel.gated_activation(x)[-1:], infernel.gated_activation(alone))
    assert torch.equal(infernel.rms_norm(x, weight, out=x)[-1:], infernel.rms_norm(alone, weight, out=alone))
    table, positions = torch.randn(7, 128, device="cuda"), torch.arange(len(x), device="cuda") % 7
    infernel.apply_rope(x.view(len(x), -1, 128), None, table, positions)
    infernel.apply_rope(alone.view(1, -1, 128), None, table, positions[-1:])
    assert torch.equal(x[-1:], alone)
