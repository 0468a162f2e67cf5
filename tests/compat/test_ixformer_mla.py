import pytest
import torch

from infernel.compat.ixformer import mla, mla_cache
from infernel.testing.inputs import Inputs

with_reference = pytest.mark.parametrize("prefix", ["vllm", "ref_vllm"])


@with_reference
def test_int8_codes_are_stored_attended_and_gathered(prefix, device):
    with device:
        cache, scales, out = torch.zeros(3, 4, 3, dtype=torch.int8), torch.zeros(3, 4, 2), torch.zeros(1, 1, 2).half()
        rows = torch.tensor([[10, 20, -5], [-128, 3, 0], [7, 7, 7]], dtype=torch.int8)
        query, table = torch.tensor([[[2, -1, 4]]], dtype=torch.int8), torch.tensor([[2]])
        written = rows[:, :2], torch.tensor([0.1, 0.01, 9]), rows[:, None, 2:], torch.tensor([[0.2], [1], [9]])
        slots, starts, query_scale = torch.tensor([8, 9, -1]), torch.tensor([0, 2]), torch.tensor([[0.5]])
        gathered = torch.zeros(2, 3)
    getattr(mla_cache, f"{prefix}_concat_and_cache_mla_int8")(*written, cache, scales, slots, "auto", None)
    assert cache.count_nonzero() == 5
    getattr(mla_cache, f"{prefix}_gather_cache_int8")(cache, scales, 2, gathered, table, starts, 1)
    assert gathered.flatten().tolist() == pytest.approx([1, 2, -1, -1.28, 0.03, 0])
    attend = getattr(mla, f"{prefix}_paged_attention_mla_int8")
    assert attend(out, query, query_scale, cache, scales, 1.0, table, starts[1:], 2) is out
    expected = torch.tensor([-2, -1.295], device=device).softmax(0) @ gathered[:, :2]
    torch.testing.assert_close(out.flatten(), expected.half(), atol=2e-3, rtol=0)


@with_reference
def test_the_fused_call_is_a_write_and_then_decode(prefix, device):
    inputs = Inputs(device, torch.float16)
    cache, query, new = inputs.normal(4, 4, 48), inputs.normal(3, 2, 48), inputs.normal(3, 1, 48)
    batch = 0.2, inputs.tensor([[3, 1], [2, 2], [0, -1]]), inputs.tensor([6, 0, 4]), 6
    expected_cache, expected, out = cache.clone(), inputs.poisoned(3, 2, 32), inputs.poisoned(3, 2, 32)
    write = getattr(mla_cache, f"{prefix}_concat_and_cache_mla")
    write(new[:, 0, :32], new[..., 32:], expected_cache, inputs.tensor([5, -1, 3]), "auto", None)
    getattr(mla, f"{prefix}_paged_attention_mla")(expected, query, expected_cache, *batch)
    fused = out, *query.split(32, 2), cache, *batch
    mla.vllm_paged_attention_mla_fused(*fused, new[:, 0, :32], new[..., 32:])
    assert torch.equal(cache[1, 1], new[0, 0])
    assert torch.equal(cache, expected_cache)
    torch.testing.assert_close(out, expected, atol=2e-3, rtol=2e-3)
    with pytest.raises(ValueError, match=r"^k_pe must"):
        mla.vllm_paged_attention_mla_fused(*fused, new[:, 0, :32])


def test_a_cache_of_bytes_is_encoded():
    cache, row = torch.zeros(1, 1, 3, dtype=torch.uint8), torch.tensor([[0.3, -30, 0]])
    mla_cache.vllm_concat_and_cache_mla(row[:, :2], row[:, 2:], cache, torch.tensor([0]), "fp8", torch.tensor(0.05))
    assert cache.flatten().tolist() == [0x4C, 0xFE, 0]


@with_reference
def test_gather_rounds_starts_down_and_stays_inside_the_table(prefix, device):
    with device:
        cache, out = torch.arange(40).view(10, 4, 1, 1).repeat(1, 1, 2, 3), torch.full((13, 2, 3), -1)
        batch = (
            torch.tensor([[5, 2, 9], [1, 0, 3], [7, 7, 7]]),
            torch.tensor([0, 6, 11, 13]),
            2,
            torch.tensor([7, 8, 0]),
        )
    getattr(mla_cache, f"{prefix}_gather_cache")(cache, out, *batch)
    assert out[:, 1, 2].tolist() == [8, 9, 10, 11, 36, 37, 12, 13, 14, 15, -1, -1, -1]
