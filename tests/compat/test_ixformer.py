import importlib.util
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from drop_in import assert_refused, attended, decode_batch, rotated, stored_as
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from infernel.compat import ixformer
from infernel.testing.inputs import Inputs

HND, V4 = ("HND", "HND"), ("SPLIT", "TRANSPOSED")
WITH_REFERENCE = pytest.mark.parametrize("prefix", ["", "ref_"], ids=["op", "reference"])
SQRT = {"use_sqrt_alibi": True}
ALL_OPTIONS = {"softcap": 2.0, "window_left": 7, "window_right": 3, **SQRT}


def decode(inputs, name="vllm_paged_attention", layouts=HND):
    query, keys, values, table, lengths, scale = decode_batch(inputs)
    return {
        "output": inputs.poisoned(4, 4, 32),
        "query": query,
        "key_cache": stored_as(layouts[0], keys),
        "value_cache": stored_as(layouts[1], values),
        "num_kv_heads": 2,
        "scale": scale,
        "block_tables": table.long(),
        **({"context_lens_cpu": None} if name.endswith(("v4", "v5")) else {}),
        "context_lens": lengths,
        "block_size": 8,
        "max_context_len": 1,
        "alibi_slopes": inputs.normal(4, std=0.3, dtype=torch.float32),
    }


@pytest.mark.parametrize(
    ("name", "layouts", "options"),
    [
        ("vllm_paged_attention", HND, {}),
        ("vllm_paged_attention_ixinfer", HND, ALL_OPTIONS | {"causal": False, "use_cuda_graph": True}),
        ("vllm_paged_attention_ixformer", HND, {"softcap": 2.0, **SQRT}),
        ("vllm_paged_attention_ixformer", HND, {"need_view": False}),
        ("vllm_paged_attention_v5", HND, SQRT),
        ("vllm_paged_attention_v4", V4, SQRT),
        ("vllm_paged_attention_v4", ("SPLIT", "SPLIT"), {}),
        ("vllm_paged_attention_v4", HND, {}),
        ("ref_vllm_paged_attention", HND, ALL_OPTIONS),
        ("ref_vllm_paged_attention", HND, {"window_left": 0}),
        ("ref_vllm_paged_attention_v5", HND, {}),
        ("ref_vllm_paged_attention_v4", V4, SQRT),
    ],
)
def test_paged_attention(name, layouts, options, device):
    arguments = decode(Inputs(device, torch.float16), name, layouts)
    if name.endswith(("ixformer", "v5")) and options.get("need_view", not name.startswith("ref_")):
        arguments["key_cache"] = arguments["key_cache"].view(20, 2, 4, 8, 8)
        arguments["value_cache"] = arguments["value_cache"].view(20, -1)
    assert getattr(ixformer, name)(*arguments.values(), **options) is arguments["output"]
    expected = attended(
        *decode_batch(Inputs(device, torch.float16)),
        arguments["alibi_slopes"],
        "use_sqrt_alibi" in options,
        options.get("softcap", 0),
        options.get("window_left", -1),
    )
    assert_close(arguments["output"], expected, atol=2e-3, rtol=2e-3)


def test_the_environment_chooses_the_attention_variant(monkeypatch):
    def chosen(value):
        monkeypatch.setenv("IXFORMER_PAGED_ATTENTION_ALGO", value)
        spec = ixformer.paged_decode.__spec__
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.vllm_paged_attention.__name__

    assert chosen("ixformer") == "vllm_paged_attention_ixformer"
    assert chosen("ixinfer") == "vllm_paged_attention_ixinfer"
    with pytest.raises(RuntimeError, match="IXFORMER_PAGED_ATTENTION_ALGO"):
        chosen("flash")


def write(inputs, layouts=HND, value_size=32):
    """Pages are as long as there are heads, so that NHD would fit the shapes too."""
    return {
        "key": inputs.normal(5, 8, 32)[:, 2:6],
        "value": inputs.normal(5, 4, value_size),
        "key_cache": stored_as(layouts[0], inputs.normal(3, 4, 4, 32)),
        "value_cache": stored_as(layouts[1], inputs.normal(3, 4, 4, 32)),
        "slot_mapping": inputs.tensor([9, -1, 0, 6], torch.int64),
    }


def written(inputs, value_size=32, encode=(lambda x: x,) * 2):
    key, value, keys, values, _ = write(inputs, HND, value_size).values()
    keys, values = encode[0](keys), encode[1](values)
    for token, block, offset in (0, 2, 1), (2, 0, 0), (3, 1, 2):
        keys[block, :, offset], values[block, :, offset, :value_size] = encode[0](key[token]), encode[1](value[token])
    return keys, values


@WITH_REFERENCE
@pytest.mark.parametrize(
    ("name", "layouts", "value_size", "rest"),
    [
        ("vllm_reshape_and_cache", HND, 20, ()),
        ("reshape_and_cache_flash", HND, 32, ("auto", 3.0, None)),
        ("vllm_reshape_and_cache_v4", V4, 32, ()),
        ("vllm_reshape_and_cache_v4", ("SPLIT", "SPLIT"), 32, ()),
    ],
)
def test_reshape_and_cache(prefix, name, layouts, value_size, rest, device):
    arguments = write(Inputs(device, torch.bfloat16), layouts, value_size)
    assert getattr(ixformer, prefix + name)(*arguments.values(), *rest) is None
    keys, values = map(stored_as, layouts, written(Inputs(device, torch.bfloat16), value_size))
    assert torch.equal(arguments["key_cache"], keys)
    assert torch.equal(arguments["value_cache"], values)


@WITH_REFERENCE
def test_reshape_and_cache_flash_encodes_fp8(prefix, device):
    encode = [
        lambda x, scale=scale: (x.float() / scale).to(torch.float8_e4m3fn).view(torch.uint8) for scale in (0.5, 4)
    ]
    key, value, keys, values, slots = write(Inputs(device, torch.float16)).values()
    caches = encode[0](keys), encode[1](values)
    getattr(ixformer, f"{prefix}reshape_and_cache_flash")(key, value, *caches, slots, "fp8", 0.5, torch.tensor(4.0))
    assert_close(caches, written(Inputs(device, torch.float16), encode=encode))


def test_cache_ops_reshape_and_cache_writes_hnd_whatever_the_shape(device):
    key, value, keys, values, slots = write(Inputs(device, torch.float16)).values()
    ixformer.vllm_cache_ops_reshape_and_cache(key, value, keys.view(3, 4, 4, 4, 8), values.view(3, -1), slots)
    assert_close((keys, values), written(Inputs(device, torch.float16)), atol=0, rtol=0)


@WITH_REFERENCE
def test_copy_and_swap_blocks(prefix, device):
    inputs = Inputs(device, torch.float16)
    keys, values, other = inputs.normal(2, 6, 3, 8), inputs.normal(2, 6, 20), inputs.normal(9, 20)
    expected = keys[:, [0, 1, 0, 3, 0, 3]], values[:, [0, 1, 0, 3, 0, 3]], other.clone()
    expected[2][[8, 0]] = values[1, [3, 1]]
    getattr(ixformer, f"{prefix}vllm_copy_blocks")([*keys], [*values], inputs.tensor([[0, 2], [0, 4], [3, 5]]))
    getattr(ixformer, f"{prefix}vllm_swap_blocks")(values[1], other, mapping=torch.tensor([[3, 8], [1, 0]]))
    assert_close((keys, values, other), expected, atol=0, rtol=0)


def test_the_references_keep_their_orders_for_overlapping_pairs():
    copied, swapped = torch.arange(3.0), torch.arange(3.0)
    ixformer.ref_vllm_copy_blocks([copied], [torch.zeros(3)], torch.tensor([[0, 1], [1, 2]]))
    ixformer.ref_vllm_swap_blocks(swapped, swapped, [(0, 1), (1, 2)])
    assert (copied.tolist(), swapped.tolist()) == ([0, 0, 1], [0, 0, 0])


def rope(inputs):
    """Flat heads cut from one projection, of which 24 channels in 32 turn."""
    query, key, _ = inputs.normal(5, 8 * 32).split([128, 64, 64], 1)
    positions = inputs.tensor([3, 0, 8, 5, 1], torch.int64)
    return {"positions": positions, "query": query, "key": key, "head_size": 32, "cos_sin_cache": inputs.normal(30, 24)}


def assert_rotates(name, device, rest, shift=0, neox=True):
    arguments = rope(Inputs(device, torch.float16))
    heads, before = (arguments["query"], arguments["key"]), rope(Inputs(device, torch.float16))
    angles = arguments["cos_sin_cache"][arguments["positions"] + shift].chunk(2, 1)
    expected = tuple(rotated(x.view(5, -1, 32), *angles, neox).flatten(1) for x in heads)
    result = getattr(ixformer, name)(*arguments.values(), *rest)
    if name.startswith("ref_"):
        assert_close(result, expected)
        assert_close(arguments, before, atol=0, rtol=0)
    else:
        assert result is None
        assert_close(heads, expected)


@WITH_REFERENCE
@pytest.mark.parametrize("neox", [True, False])
def test_rotary_embedding(prefix, neox, device):
    offsets = torch.tensor([10, 0, 20, 0, 10], device=device)
    assert_rotates(f"{prefix}vllm_rotary_embedding", device, [] if neox else [False], neox=neox)
    assert_rotates(f"{prefix}vllm_batched_rotary_embedding", device, [neox, 24, offsets], offsets, neox)


@WITH_REFERENCE
@pytest.mark.parametrize(
    ("long_offset", "k", "shift"), [(None, 8, 0), (None, 7, 7), (True, 9, 9), ([False], 7, 0), ([4], 7, 4)]
)
def test_rotary_embedding_phi(prefix, long_offset, k, shift, device):
    offsets = torch.tensor([10, 0, 2, 0, 10], device=device)
    given = None if long_offset is None else torch.tensor(long_offset, device=device)
    assert_rotates(f"{prefix}vllm_rotary_embedding_phi", device, [given, k, offsets], offsets + shift)


def test_rotary_embedding_takes_a_batch_of_sequences(device):
    inputs = Inputs(device, torch.float16)
    positions, query, key, table = inputs.permutation(6), *inputs.normal(2, 6, 2, 32), inputs.normal(6, 32)
    expected = tuple(rotated(x, *table[positions].chunk(2, 1)) for x in (query, key))
    ixformer.vllm_rotary_embedding(positions.view(2, 3), query.view(2, 3, 64), key.view(2, 3, 2, 32), 32, table)
    assert_close((query, key), expected)


@WITH_REFERENCE
@pytest.mark.parametrize("separate", [False, True])
def test_rotary_embedding_with_key_layer_norm(prefix, separate, device):
    inputs = Inputs(device, torch.float16)
    positions, query, key, size, table = rope(inputs).values()
    weight, bias, key_out = inputs.normal(32), inputs.normal(32), inputs.poisoned(5, 64) if separate else None
    old_key, angles = key.clone(), table[positions].chunk(2, 1)
    new_query, z = (rotated(x.double().view(5, -1, 32), *angles, neox=False) for x in (query, key))
    new_key = (z - z.mean(2, True)) / (z.var(2, correction=0, keepdim=True) + 0.1).sqrt() * weight + bias
    function = getattr(ixformer, f"{prefix}vllm_rotary_embedding_with_key_layer_norm")
    result = function(positions, query, key, weight, bias, size, table, key_out, 0.1, False)
    assert_close(result[0], new_query.flatten(1).half())
    assert_close(result[1], (new_key if prefix and not separate else new_key.flatten(1)).half())
    assert (result[0] is query, result[1] is key, result[1] is key_out) == (
        not prefix,
        not (prefix or separate),
        separate,
    )
    assert torch.equal(key, old_key) == bool(prefix or separate)


def test_advance_step_flashattn(device):
    inputs = Inputs(device, torch.float16)
    tokens, positions, slots = inputs.tensor([[9] * 4] * 3, torch.int64)
    lengths = inputs.tensor([16, 5, 32, 7])
    ixformer.advance_step_flashattn(
        num_seqs=4,
        num_queries=3,
        block_size=16,
        input_tokens=tokens,
        sampled_token_ids=inputs.tensor([[101], [102], [103]], torch.int64),
        input_positions=positions,
        seq_lens=lengths,
        slot_mapping=slots,
        block_tables=inputs.tensor([[7, 3], [2**30, 0], [1, 2], [4, 5]]),
    )
    assert tokens.tolist() == [101, 102, 103, 0]
    assert positions.tolist() == [16, 5, 32, 0]
    assert lengths.tolist() == [17, 6, 33, 7]
    assert slots.tolist() == [48, 2**34 + 5, -1, -1]


def test_weak_ref_tensor_shares_memory_without_owning_it(device):
    tensor = torch.arange(24.0, device=device).view(4, 6)[1:, 2:].T
    weak, storage = ixformer.weak_ref_tensor(tensor), StorageWeakRef(tensor.untyped_storage())
    assert (weak.data_ptr(), weak.stride(), weak.storage_offset()) == (tensor.data_ptr(), tensor.stride(), 0)
    assert torch.equal(weak, tensor.add_(1))
    assert ixformer.weak_ref_tensor(tensor[:0]).shape == (0, 3)
    del tensor
    assert storage.expired()


def test_llama_mlp(device, monkeypatch):
    inputs = Inputs(device, torch.float16)
    gate_up, down, x = (
        torch.nn.Parameter(inputs.normal(96, 32, std=0.2)),
        inputs.poisoned(32, 48),
        inputs.normal(2, 3, 32),
    )
    mlp = ixformer.vllm_llama_mlp(gate_up, down, 32, 96, 2)
    down.copy_(inputs.normal(32, 48, std=0.2))
    gate, up = (x.float() @ gate_up.detach().float().T).chunk(2, -1)
    expected, output = (F.silu(gate) * up @ down.float().T).half(), inputs.poisoned(2, 3, 64)[..., ::2]
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor, group: tensor.mul_(len(group)))
    mlp.forward(x, output, ["first rank", "second rank"])
    assert_close(output, 2 * expected, atol=1e-2, rtol=1e-2)
    assert mlp(x) is x
    assert_close(x, expected, atol=1e-2, rtol=1e-2)
    with pytest.raises(ValueError, match="intermediate_size"):
        ixformer.vllm_llama_mlp(gate_up, down, 32, 50, 2)


def flash_write(inputs):
    return write(inputs) | {"kv_cache_dtype": "auto", "k_scale": 1.0, "v_scale": 1.0}


def batched_rope(inputs):
    return rope(inputs) | {"is_neox_style": True, "rotary_dim": 24, "offsets": inputs.permutation(5)}


HALF = partial(torch.zeros, dtype=torch.float16)


@pytest.mark.parametrize(
    ("name", "make", "change", "error"),
    [
        ("vllm_paged_attention", decode, {"num_kv_heads": 4}, ValueError),
        ("vllm_paged_attention", decode, {"block_size": 16}, ValueError),
        ("vllm_paged_attention", decode, {"key_cache": HALF(20, 512)}, ValueError),
        ("vllm_paged_attention_ixformer", decode, {"value_cache": HALF(20, 500)}, ValueError),
        ("reshape_and_cache_flash", flash_write, {"kv_cache_dtype": "int8"}, RuntimeError),
        ("reshape_and_cache_flash", flash_write, {"value": HALF(5, 4, 40)}, ValueError),
        ("vllm_reshape_and_cache", write, {"value_cache": torch.zeros(3, 4, 4, 32)}, TypeError),
        ("vllm_reshape_and_cache", write, {"value": HALF(6, 4, 32, device="meta")}, ValueError),
        ("vllm_cache_ops_reshape_and_cache", write, {"value_cache": HALF(3, 4, 4, 32).transpose(2, 3)}, ValueError),
        ("vllm_reshape_and_cache_v4", partial(write, layouts=V4), {"value_cache": HALF(3, 4, 4, 32)}, ValueError),
        ("vllm_rotary_embedding", rope, {"key": HALF(5, 48)}, ValueError),
        ("vllm_batched_rotary_embedding", batched_rope, {"rotary_dim": 32}, ValueError),
        ("vllm_batched_rotary_embedding", batched_rope, {"offsets": torch.zeros(5)}, TypeError),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(name, make, change, error):
    assert_refused(getattr(ixformer, name), lambda: make(Inputs("cpu", torch.float16)), change, error, *change)
