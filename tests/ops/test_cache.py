"""Caches: a scale for each head, none of their blocks, memory that is still in use, and compiled writes."""

import pytest
import torch

import infernel
from infernel.compat._ops.partitioned import partitioned_attention
from infernel.compat.ixformer.kv_cache import reshape_and_cache_flash, vllm_swap_blocks
from infernel.compat.sgl_kernel.kvcacheio import transfer_kv_per_layer_mla
from infernel.testing.inputs import Inputs
from infernel.testing.ops.attention import paged_batch, partitioned_batch
from infernel.testing.ops.cache import E4M3, VLLM_LAYOUT, cache_write
from infernel.testing.ops.mla import mla_batch


def codes(x, scales):
    return (x.float() / scales[:, None]).clamp(-448, 448).to(E4M3).view(torch.uint8)


@pytest.mark.parametrize("writer", ["plain", "with rope", "compat"])
def test_a_write_takes_a_scale_for_each_head(writer, device):
    inputs = Inputs(device, torch.float16)
    batch = cache_write(inputs, layouts=("HND", "HND"), fp8=E4M3, hostile=False)
    key, value, key_cache, value_cache, slots, *_ = batch.values()
    key_scale, value_scale = inputs.tensor([[0.003, 2.0], [0.5, 0.01], [7.0, 0.3]], torch.float32).T
    scales = {"key_scale": key_scale, "value_scale": value_scale}
    if writer == "plain":
        infernel.write_cache(**batch | scales)
    elif writer == "with rope":
        quarter_turn = torch.eye(2, device=device)[1].repeat_interleave(32).expand(21, 64)
        infernel.rope_and_write_cache(inputs.normal(21, 6, 64), cos_sin=quarter_turn, positions=None, **batch | scales)
        key = torch.cat([-key[..., 32:], key[..., :32]], 2)
    else:
        caches = (cache.view(torch.uint8).transpose(1, 2) for cache in (key_cache, value_cache))
        reshape_and_cache_flash(key, value, *caches, slots, "fp8", key_scale, value_scale)
    for rows, cache, scale in (key, key_cache, key_scale), (value, value_cache, value_scale):
        assert torch.equal(cache.view(torch.uint8)[slots // 16, slots % 16], codes(rows, scale))


@pytest.mark.parametrize("partitioned", [False, True])
def test_attention_reads_a_scale_for_each_head(partitioned, device):
    inputs = Inputs(device, torch.float32)
    scales = {"key_scale": [0.11, -0.02], "value_scale": [0.07, 0.3]}
    scales = {name: inputs.tensor(values, torch.float32) for name, values in scales.items()}
    batch = paged_batch(inputs, [20, 3], layouts=VLLM_LAYOUT, fp8=E4M3, hostile=False)
    decoded = {
        "key_cache": batch["key_cache"].float() * scales["key_scale"].view(2, 1, 1, 1),
        "value_cache": batch["value_cache"].float() * scales["value_scale"].view(2, 1),
    }
    with infernel.use_backend("float64"):
        expected = infernel.paged_attention(**batch | decoded | {"out": None})
    if partitioned:
        partitioned_attention(**partitioned_batch(inputs, [20, 3], fp8=E4M3, hostile=False) | batch | scales)
    else:
        infernel.paged_attention(**batch | scales)
    torch.testing.assert_close(batch["out"], expected)


def test_scales_for_other_heads_are_named():
    with pytest.raises(ValueError, match=r"value_scale must .* have shape \[3\]"):
        infernel.write_cache(**cache_write(Inputs("cpu", torch.float16), fp8=E4M3) | {"value_scale": torch.ones(2)})


def test_a_cache_of_no_blocks(device):
    def emptied(batch):
        return {name: value[:0] if name.endswith("cache") else value for name, value in batch.items()}

    inputs = Inputs(device, torch.float32)
    batch = emptied(paged_batch(inputs, [20, 3]))
    with pytest.raises(ValueError, match="key_cache must have a block"):
        infernel.paged_attention(**batch)
    with pytest.raises(ValueError, match="cache must have a block"):
        infernel.mla_attention(**emptied(mla_batch(inputs, [20, 3], heads=2, sizes=(64, 32))))
    # Without a table there are no keys, and every slot lies past the cache.
    assert not infernel.paged_attention(**batch | {"block_table": None}).any()
    infernel.write_cache(**emptied(cache_write(inputs)))


@pytest.mark.parametrize(
    ("views", "read", "written", "fault"),
    [
        (lambda pool: (pool, pool), [0, 1, 2], [1, 2, 3], r"destination_ids\[0\] .* source_ids\[1\] reads\), got 1"),
        (lambda pool: (pool[:-1], pool[1:]), [4, 5], [4, 5], r"destination_ids\[0\] .* source_ids\[1\] reads"),
        (lambda pool: (pool, pool.clone()), [0, 1], [3, 3], r"destination_ids\[1\] .* destination_ids\[0\] also"),
        (lambda pool: (pool, pool.clone()), [0, 1, 2], [1, 2, 3], None),
        (lambda pool: pool.unbind(1), [0, 1, 2], [1, 2, 3], None),
        (lambda pool: (pool, pool), [0, 0, 0, 0, 1, -1], [0, 1, 1, 2, -1, 0], None),
    ],
)
def test_checked_mode_names_pairs_that_overlap(views, read, written, fault):
    source, destination = views(torch.arange(48.0).view(8, 2, 3))
    ids, expected = (torch.tensor(read), torch.tensor(written)), destination.clone()
    with infernel.set_mode(check=True):
        if fault:
            with pytest.raises(ValueError, match=fault):
                infernel.copy_blocks([source], [destination], *ids)
        else:
            expected[written[:4]] = source[read[:4]]
            infernel.copy_blocks([source], [destination], *ids)
    assert torch.equal(destination, expected)


def test_checked_mode_names_pages_that_overlap_in_part():
    pool = torch.zeros(16, 4)
    with infernel.set_mode(check=True), pytest.raises(ValueError, match="overlaps"):
        transfer_kv_per_layer_mla(pool, pool, torch.arange(4), torch.arange(3, 7), "direct", 4, 4)


COPIES = {
    "native": lambda source, target, ids: infernel.copy_blocks([source], [target], ids, ids),
    "swap": lambda source, target, ids: vllm_swap_blocks(source, target, ids[:, None].expand(-1, 2)),
    "kvcacheio": lambda source, target, ids: transfer_kv_per_layer_mla(source, target, ids, ids, "kernel", 1, 1024),
}


@pytest.mark.gpu
@pytest.mark.parametrize("to_host", [False, True])
@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES.keys())
def test_a_dropped_pinned_tensor_is_not_reused_during_its_copy(copy, to_host):
    def pinned(value):
        return torch.empty(64, 1024, pin_memory=True).fill_(value)

    def queue_copy():
        copy(*((cache, pinned(1)) if to_host else (pinned(1), cache)), ids)

    cache, ids = torch.zeros(64, 1024, device="cuda"), torch.arange(64, device="cuda")
    # Compiling, and pinning new memory, would wait for the GPU.
    queue_copy()
    later = [pinned(0) for _ in range(9)]
    later.clear()
    cache.zero_()
    torch.cuda.synchronize()
    torch.cuda._sleep(400_000_000)
    queue_copy()
    later = [pinned(2) for _ in range(8)]
    assert not torch.cuda.current_stream().query(), "the copy should still be waiting"
    torch.cuda.synchronize()
    assert (cache == (0 if to_host else 1)).all()
    assert all((tensor == 2).all() for tensor in later)


@pytest.mark.gpu
def test_a_pool_that_is_indexed_in_a_compiled_function_is_not_copied():
    def step(query, key, value, pool, slots, block_table, seq_lens):
        infernel.write_cache(key, value, pool[0], pool[1], slots)
        return infernel.paged_attention(query, pool[0], pool[1], block_table, seq_lens)

    inputs = Inputs("cuda", torch.bfloat16)
    query, key, value = (torch.randn(2, 8, 128, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    pool = query.new_zeros(2, 4096, 16, 8, 128)
    batch = query, key, value, pool, inputs.tensor([16, 80]), inputs.tensor([[1], [5]]), inputs.tensor([1, 1])
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True)
    compiled(*batch)
    pool.zero_()
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    out = compiled(*batch)
    assert torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before < pool.nbytes // 16
    assert torch.equal(pool[0, 1::4, 0][:2], key)
    torch.testing.assert_close(out, value)
