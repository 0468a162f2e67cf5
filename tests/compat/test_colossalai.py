import pytest
import torch
from drop_in import assert_refused, attended, decode_batch, normalised, rotated, stored_as
from torch.testing import assert_close

from infernel.compat import colossalai
from infernel.testing.inputs import Inputs

FP8 = pytest.mark.parametrize("fp8", [False, True], ids=["fp16", "e5m2"])


def encoded(x, fp8):
    return x.clamp(-57344, 57344).to(torch.float8_e5m2).view(torch.uint8) if fp8 else x


@pytest.mark.parametrize(("fp8", "workspaces"), [(False, 2), (True, 2), (False, 3)])
def test_flash_decoding_attention(fp8, workspaces, device):
    inputs = Inputs(device, torch.float16)
    query, keys, values, table, lengths, scale = decode_batch(inputs)
    keys, values = (cache.to(torch.float8_e5m2).half() for cache in (keys, values))
    slopes, out = inputs.normal(4, std=0.2, dtype=torch.float32), inputs.poisoned(4, 128)
    caches = stored_as("SPLIT", encoded(keys, fp8)), encoded(values, fp8)
    colossalai.flash_decoding_attention(out, query, *caches, lengths, table, 8, 1, *[None] * workspaces, slopes, scale)
    expected = attended(query, keys, values, table, lengths, scale, slopes)
    assert_close(out, expected.flatten(1), atol=2e-3, rtol=2e-3)


def cache_copy(inputs, tokens, fp8=False):
    """The arguments, and the caches as `[block, head, slot, dim]`. Half of 72 is no whole number of chunks."""
    key, value = inputs.normal(tokens, 4, 72).chunk(2, 1)
    keys, values = (encoded(inputs.normal(10, 2, 16, 72), fp8) for _ in range(2))
    arguments = {
        "key": key,
        "value": value,
        "key_cache": stored_as("SPLIT", keys),
        "value_cache": values.clone(),
        "sequence_lengths": inputs.tensor([35, 18, 0, 17]),
        "block_tables": inputs.tensor([[7, 2, 9], [5, 3, -1], [1, 1, 1], [4, -1, -1]]),
    }
    return arguments, keys, values


def assert_stored(arguments, keys, values, places, key=None):
    """`places` maps each token that is stored to its block and offset."""
    for token, (block, offset) in places.items():
        for cache, rows in (keys, arguments["key"] if key is None else key), (values, arguments["value"]):
            cache[block, :, offset] = encoded(rows[token], cache.dtype == torch.uint8)
    assert torch.equal(arguments["key_cache"], stored_as("SPLIT", keys))
    assert torch.equal(arguments["value_cache"], values)


@FP8
def test_decode_kv_cache_memcpy(fp8, device):
    arguments, keys, values = cache_copy(Inputs(device, torch.float16), 4, fp8)
    arguments["key"][0, 0, 0] = 65000
    colossalai.decode_kv_cache_memcpy(*arguments.values())
    assert_stored(arguments, keys, values, {0: (9, 2), 1: (3, 1)})


def test_decode_kv_cache_memcpy_takes_its_batch_from_the_key(device):
    arguments, keys, values = cache_copy(Inputs(device, torch.float16), 1)
    colossalai.decode_kv_cache_memcpy(*arguments.values())
    assert_stored(arguments, keys, values, {0: (9, 2)})


@FP8
def test_context_kv_cache_memcpy(fp8, device):
    inputs = Inputs(device, torch.float16)
    arguments, keys, values = cache_copy(inputs, 75, fp8)
    *tensors, table = arguments.values()
    colossalai.context_kv_cache_memcpy(*tensors, inputs.tensor([0, 37, 55, 56, 73]), table, inputs.tensor(34))
    prompts = (0, 34, [7, 2, 9]), (37, 18, [5, 3]), (56, 16, [4])
    places = {start + j: (blocks[j // 16], j % 16) for start, count, blocks in prompts for j in range(count)}
    assert_stored(arguments, keys, values, places)


@FP8
def test_rotary_embedding_and_cache_copy(fp8, device):
    inputs = Inputs(device, torch.float16)
    arguments, keys, values = cache_copy(inputs, 4, fp8)
    key, value, *rest = arguments.values()
    # Whole numbers make the rotation exact, so that the caches can be compared bit for bit.
    query, cos, sin = (inputs.normal(*shape, std=3).round() for shape in ((4, 6, 72), (4, 36), (4, 36)))
    old_key, expected = key.mul_(3).round_().clone(), rotated(query, cos, sin)
    colossalai.rotary_embedding_and_cache_copy(query, key, value, cos, sin, *rest, False)
    assert torch.equal(query, expected)
    assert torch.equal(key, old_key)
    assert_stored(arguments, keys, values, {0: (9, 2), 1: (3, 1)}, rotated(key, cos, sin))


def test_rotary_embedding_reads_half_a_head_of_angles_and_matches_pytorch_in_fp32(device):
    inputs = Inputs(device, torch.float32)
    heads, cos, sin = inputs.normal(9, 6, 64), inputs.normal(12, 64), inputs.normal(12, 64)
    (a, b), c, s = heads.chunk(2, -1), cos[:9, None, :32], sin[:9, None, :32]
    expected = torch.cat([a * c - b * s, b * c + a * s], -1)
    colossalai.rotary_embedding(heads[:, :4], heads[:, 4:], cos, sin, None)
    assert_close(heads, expected, atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize(("is_prompts", "rows"), [(True, [0, 1, 0, 1, 2, -1]), (False, [1, -1, 2, -1, -1, -1])])
def test_get_cos_and_sin(is_prompts, rows, device):
    inputs = Inputs(device, torch.float16)
    tables, outputs = inputs.normal(2, 8, 20), inputs.normal(2, 6, 20)
    expected = torch.where(inputs.tensor(rows)[:, None] < 0, outputs, tables[:, rows])
    colossalai.get_cos_and_sin(*tables, *outputs, inputs.tensor([2, 0, 3]), inputs.tensor(1), is_prompts)
    assert torch.equal(outputs, expected)


def test_norms(device):
    inputs = Inputs(device, torch.float16)
    x, residual, weight, out = *inputs.normal(2, 2, 3, 70), inputs.normal(70), inputs.poisoned(2, 3, 70)
    colossalai.rms_layernorm(out, x, weight, 0.5)
    assert_close(out, normalised(x, weight, 0.5))
    total = x.float() + residual
    colossalai.fused_add_rms_layernorm(x, residual, weight, 0.5)
    assert_close((x, residual), (normalised(total, weight, 0.5), total.half()))


@pytest.mark.parametrize(("shape", "result"), [((2, 3, 40), (3, 40)), ((2, 40), (40,)), ((4, 3, 40), (2, 3, 40))])
def test_silu_and_mul_splits_the_first_dimension(shape, result, device):
    ins = Inputs(device, torch.float32).normal(*shape)
    gate, up = ins.chunk(2)
    assert_close(colossalai.silu_and_mul(ins), (gate * gate.sigmoid() * up).view(result))


def test_convert_fp8_takes_the_input_first(device):
    codes, decoded = torch.empty(4, dtype=torch.uint8, device=device), torch.empty(4, device=device)
    colossalai.convert_fp8(torch.tensor([1.0, -2.5, 0.3, 1e5], device=device), codes)
    colossalai.convert_fp8(codes, decoded)
    assert bytes(codes.tolist()) == bytes.fromhex("3C C1 35 7B")
    assert decoded.tolist() == [1, -2.5, 0.3125, 57344]


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        ({"key_cache": torch.zeros(10, 2, 16, 72).half()}, ValueError, "key_cache"),
        ({"value_cache": torch.zeros(10, 16, 2, 72).half()}, ValueError, "value_cache"),
        ({"value_cache": torch.zeros(10, 2, 16, 72, dtype=torch.uint8)}, TypeError, "value_cache"),
        ({"value": torch.zeros(4, 2, 72)}, TypeError, "value"),
        ({"value": torch.zeros(4, 2, 72, dtype=torch.float16, device="meta")}, ValueError, "value"),
        ({"sequence_lengths": torch.ones(3, dtype=torch.int32)}, ValueError, "sequence_lengths"),
        ({"block_tables": torch.zeros(4, 3)}, TypeError, "block_table"),
        ({"cos": torch.zeros(4, 35).half()}, ValueError, "cos"),
        ({"sin": torch.zeros(3, 36).half()}, ValueError, "sin"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(change, error, named):
    def make():
        inputs = Inputs("cpu", torch.float16)
        rope = {"query": inputs.normal(4, 6, 72), "cos": inputs.normal(4, 36), "sin": inputs.normal(4, 36)}
        return cache_copy(inputs, 4)[0] | rope | {"high_precision": True}

    assert_refused(colossalai.rotary_embedding_and_cache_copy, make, change, error, named)


def test_other_misuse_is_refused():
    with pytest.raises(ValueError, match="even first dimension"):
        colossalai.silu_and_mul(torch.zeros(3, 8))
    with pytest.raises(RuntimeError, match="uint8"):
        colossalai.convert_fp8(torch.zeros(4), torch.zeros(4))
    with pytest.raises(RuntimeError, match="shape"):
        colossalai.convert_fp8(torch.zeros(4), torch.zeros(2, 2, dtype=torch.uint8))
    with pytest.raises(TypeError, match="12 or 13"):
        colossalai.flash_decoding_attention(*[None] * 14)
