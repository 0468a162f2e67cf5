import runpy
from pathlib import Path

import pytest
import torch
from catalogue_cases import assert_op_matches
from hypothesis import given
from hypothesis import strategies as st

from infernel.attention.mla.cache import gather_mla_cache
from infernel.compat._ops.extended import mla_attention
from infernel.testing.inputs import Inputs
from infernel.testing.ops.mla import mla_batch

SMALL = {"heads": 3, "sizes": (32, 16), "page_size": 4}


def test_the_deepseek_example_gives_the_models_own_logits(device):
    pytest.importorskip("transformers")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "deepseek_v3.py"))
    ours, own = example["both_logits"](device)
    assert own.std() > 1
    torch.testing.assert_close(ours, own, atol=1e-4, rtol=1e-4)


def assert_kernel_matches(device, dtype, *arguments, **options):
    assert_op_matches("mla_attention", lambda inputs: mla_batch(inputs, *arguments, **options), dtype, device)


def test_any_lengths(kernel_device):
    @given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 5)), min_size=2, max_size=3))
    def check(sequences):
        assert_kernel_matches(kernel_device, torch.float16, *zip(*sequences, strict=True), **SMALL)

    check()


def test_an_empty_sequence_gives_zeros_and_minus_infinity(device):
    batch = mla_batch(Inputs(device, torch.float16), [13, 0], **SMALL)
    out = mla_attention(**batch)
    assert out[0].isfinite().all()
    assert not out[1].any()
    assert (batch["lse"][1] == -torch.inf).all()


@pytest.mark.parametrize("factor", [2.0**-30, 2.0**30])
def test_int8_scales_may_lie_outside_fp16s_range(factor, device):
    batch = mla_batch(Inputs(device, torch.bfloat16), [50], codes=torch.int8, **SMALL)
    batch["slot_scales"][batch["block_table"][0, 1]] = 0
    expected = mla_attention(**batch).clone()
    out = mla_attention(**batch | {"slot_scales": batch["slot_scales"] * factor, "scale": batch["scale"] / factor})
    assert expected.abs().mean() > 0.05
    torch.testing.assert_close(out / factor, expected, atol=2e-3, rtol=2**-7)


@pytest.mark.parametrize("codes", [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_code_is_decoded_exactly(codes, device):
    """A sequence of one key returns that key's latent."""
    cache = torch.arange(256, dtype=torch.uint8).view(codes)
    cache = torch.where(cache.float().isfinite(), cache.view(torch.uint8), 0).view(1, 1, 256)
    cache = torch.cat([cache, cache.roll(1), cache[..., :32]], 2).to(device).view(codes)
    with device:
        scales = torch.ones(1, 1, 2) if codes == torch.int8 else None
        query, rope_query = torch.zeros(1, 1, 544, dtype=torch.float16).split(512, 2)
        batch = query, rope_query, cache, torch.tensor([[0]]), torch.tensor([1])
    assert torch.equal(mla_attention(*batch, scale=1.0, slot_scales=scales), cache[..., :512].half())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([32768, 512, 77, 4096], {}),
        ([4096] * 5, {"heads": 128}),
        ([9000, 3000, 130], {"codes": torch.int8, "int8_query": True}),
        ([9000, 3000, 130], {"codes": torch.float8_e4m3fn}),
    ],
)
def test_production_sizes(lengths, options):
    assert_kernel_matches("cuda", torch.bfloat16, lengths, **options)


@pytest.mark.gpu
def test_a_block_past_32_bit_offsets():
    batch = mla_batch(Inputs("cuda", torch.bfloat16), [300], page_size=480, hostile=False, append=True)
    far = batch | {"cache": batch["cache"].new_empty(7769, 480, 576), "block_table": batch["block_table"] + 7768}
    far["cache"][7768] = batch["cache"][0]
    assert torch.equal(mla_attention(**far | {"out": torch.empty_like(batch["out"])}), mla_attention(**batch))
    rows = batch["cache"].new_empty(300, 576)
    gather_mla_cache(far["cache"], far["block_table"], torch.tensor([0, 300], device="cuda"), rows)
    assert torch.equal(rows, batch["cache"][0, :300])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"query": torch.zeros(2, 3, 513)}, "query"),
        ({"rope_query": torch.zeros(2, 3, 8)}, "cache"),
        ({"slot_scales": torch.zeros(8, 4, 2)}, "slot_scales"),
        ({"cache": torch.zeros(8, 4, 48, dtype=torch.int8)}, "slot_scales"),
        ({"query_scales": torch.zeros(2, 3)}, "query_scales"),
        ({"new_latent": torch.zeros(2, 32)}, "new_rope_key"),
        ({"new_latent": torch.zeros(3, 32), "new_rope_key": torch.zeros(3, 16)}, "new_latent"),
        ({"softcap": 0.0}, "softcap"),
    ],
)
def test_a_bad_argument_is_named(change, named):
    with pytest.raises((TypeError, ValueError), match=f"^{named} must"):
        mla_attention(**mla_batch(Inputs("cpu", torch.float32), [20, 8], **SMALL) | change)
