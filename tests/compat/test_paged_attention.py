import inspect
import math

import pytest
import torch
from drop_in import assert_refused
from recorded import vllm_paged_attention as calls

from infernel import set_mode
from infernel.compat import paged_attention as vllm
from infernel.testing.compare import touched_memory, worst_error
from infernel.testing.inputs import Inputs


def uniform_keys(device, length, heads=(1, 1), size=8):
    """One sequence in consecutive blocks of 8, and its key and value caches, which are zeros."""
    blocks = math.ceil(length / 8)
    keys = torch.zeros(blocks, heads[1], size // 4, 8, 4, device=device)
    values = torch.zeros(blocks, heads[1], size, 8, device=device)
    arguments = {
        "out": torch.full((1, heads[0], size), torch.nan, device=device),
        "query": torch.ones(1, heads[0], size, device=device),
        "key_cache": keys,
        "value_cache": values,
        "num_kv_heads": heads[1],
        "scale": 1 / size,
        "block_tables": torch.arange(blocks, dtype=torch.int32, device=device)[None],
        "seq_lens": torch.tensor([length], dtype=torch.int32, device=device),
        "block_size": 8,
        "max_seq_len": length,
        "alibi_slopes": None,
        "kv_cache_dtype": "auto",
        "k_scale": 7.0,
        "v_scale": None,
    }
    return arguments, keys, values


def test_v2_fills_the_start_of_oversized_workspaces(device):
    arguments, keys, values = uniform_keys(device, 600)
    keys[64:], values[:64], values[64:] = 1, 1, 3
    exp_sum, max_logits, tmp_out = (torch.full((size,), -7.0, device=device) for size in (5, 5, 40))
    vllm.paged_attention_v2(
        **arguments | {"max_seq_len": 1500}, exp_sum=exp_sum, max_logits=max_logits, tmp_out=tmp_out
    )
    assert max_logits.tolist() == pytest.approx([0, 1, -7, -7, -7], abs=1e-6)
    assert exp_sum.tolist() == pytest.approx([512, 88, -7, -7, -7])
    assert tmp_out.tolist() == pytest.approx([1] * 8 + [3] * 8 + [-7] * 24)
    assert arguments["out"].flatten().tolist() == pytest.approx([1.6369] * 8, abs=1e-4)


def test_v2_stays_inside_workspaces_that_are_too_short_for_the_sequence(device):
    arguments, _, values = uniform_keys(device, 600)
    values[:64], values[64:] = 1, 3
    exp_sum, max_logits, tmp_out = (torch.full((size,), -7.0, device=device) for size in (2, 2, 16))
    vllm.paged_attention_v2(**arguments | {"max_seq_len": 512}, exp_sum=exp_sum, max_logits=max_logits, tmp_out=tmp_out)
    assert exp_sum.tolist() == [512, -7]
    assert tmp_out[8:].tolist() == [-7] * 8


@pytest.mark.parametrize(
    ("step", "rank", "strided_blocks"),
    [
        (1, 0, [(3, 7), (2, 6), (1, 5), (0, 4)]),
        (-1, 0, [(3, 7), (3, 7), (2, 6), (2, 6)]),
        (-1, 1, [(1, 5), (1, 5), (0, 4), (0, 4)]),
    ],
)
def test_each_head_sees_its_own_sparse_blocks(step, rank, strided_blocks, device):
    arguments, _, values = uniform_keys(device, 600, heads=(4, 2), size=16)
    for block in range(10):
        values[8 * block : 8 * block + 8, :, block] = 1
    vllm.paged_attention_v1(*arguments.values(), rank, 2, 4, 64, step)
    assert [tuple(head.nonzero().flatten().tolist()) for head in arguments["out"][0]] == [
        (*b, 8, 9) for b in strided_blocks
    ]


def test_v1_ignores_the_maximum_length_and_reads_a_4d_key_cache_as_split(device):
    arguments = calls.decode(Inputs(device, torch.float16))
    vllm.paged_attention_v1(**arguments)
    again = {"out": torch.empty_like(arguments["out"]), "max_seq_len": 1}
    vllm.paged_attention_v1(**arguments | again | {"key_cache": arguments["key_cache"].view(-1, 2, 32, 16)})
    assert torch.equal(again["out"], arguments["out"])


def test_writes_land_at_the_documented_offsets(device):
    key = torch.zeros(1, 2, 32, dtype=torch.float16, device=device)
    key[0, 1, 19] = 1
    slots = torch.tensor([37], device=device)
    split, transposed, flash_keys, flash_values = torch.zeros(4, 3, 1024, dtype=torch.float16, device=device)
    vllm.reshape_and_cache(key, key, split.view(3, 2, 4, 16, 8), transposed.view(3, 2, 32, 16), slots, "auto", 1.0, 1.0)
    vllm.reshape_and_cache_flash(
        key, key, *(c.view(3, 16, 2, 32) for c in (flash_keys, flash_values)), slots, "auto", 1.0, 1.0
    )
    found = [cache.flatten().nonzero().item() for cache in (split, transposed, flash_keys, flash_values)]
    assert found == [2859, 2869, 2419, 2419]


@pytest.mark.parametrize(
    ("kv_dtype", "codes"),
    [("fp8", "38 2A 58 5A FE 7E 7E"), ("auto", "38 2A 58 5A FE 7E 7E"), ("fp8_e5m2", "3C 35 4C 4D E0 7B 7B")],
)
def test_convert_fp8_rounds_to_even_and_saturates(kv_dtype, codes, device):
    output = torch.empty(7, 1, dtype=torch.uint8, device=device)
    vllm.convert_fp8(output, torch.tensor([1.0, 0.3, 17, 19, -500, 1e5, torch.inf], device=device), kv_dtype=kv_dtype)
    assert bytes(output.flatten().tolist()) == bytes.fromhex(codes)


def test_convert_fp8_decodes_with_a_tensor_scale(device):
    output = torch.empty(2, device=device)
    vllm.convert_fp8(output, torch.tensor([0x4C, 0xFE], dtype=torch.uint8, device=device), torch.tensor(0.05))
    assert output.tolist() == pytest.approx([0.3, -22.4])


def test_copy_blocks_leaves_neighbouring_layers_alone(device):
    buffer = torch.randn(6, 4, 2, 8, 16, device=device)
    expected = buffer.clone()
    expected[[4, 1, 5], 1:3] = buffer[[0, 0, 2], 1:3]
    vllm.copy_blocks([buffer[:, 1]], [buffer[:, 2]], torch.tensor([[0, 4], [0, 1], [2, 5]]))
    vllm.copy_blocks([buffer[:, 0]], [buffer[:, 3]], torch.tensor([]))
    assert torch.equal(buffer, expected)


def test_copy_blocks_takes_no_layers_but_not_unequal_numbers_of_them():
    cache, mapping = torch.arange(2.0), torch.tensor([[0, 1]])
    with set_mode(check=True):
        vllm.copy_blocks([], [], mapping)
    with pytest.raises(ValueError, match=r"^block_mapping must"):
        vllm.copy_blocks([], [], mapping[0])
    with pytest.raises(ValueError, match=r"^value_caches must have the 1 layers"):
        vllm.copy_blocks([cache], [], mapping)
    assert cache.tolist() == [0, 1]


PLACES = {"cpu": lambda t: t, "pinned": lambda t: t.pin_memory(), "cuda": lambda t: t.cuda()}
ON_GPU = [("cuda", "cuda"), ("cuda", "pinned"), ("pinned", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")]


@pytest.mark.parametrize(
    ("source", "target"), [("cpu", "cpu"), *(pytest.param(*p, marks=pytest.mark.gpu) for p in ON_GPU)]
)
def test_swap_blocks_copies_one_way(source, target):
    src, dst = torch.randn(5, 2, 4, 33), torch.randn(9, 2, 4, 33)
    expected = dst.clone()
    expected[[8, 0], 1] = src[[3, 4], 0]
    placed_src, placed_dst = PLACES[source](src.clone()), PLACES[target](dst)
    vllm.swap_blocks(placed_src[:, 0], placed_dst[:, 1], torch.tensor([[3, 8], [4, 0]]))
    if "cuda" in (source, target):
        torch.cuda.synchronize()
    assert torch.equal(placed_dst.cpu(), expected)
    assert torch.equal(placed_src.cpu(), src)


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        ({"kv_cache_dtype": "int8"}, RuntimeError, "kv_cache_dtype"),
        ({"kv_cache_dtype": "fp8"}, TypeError, "key_cache"),
        ({"block_tables": torch.zeros(2, 38)}, TypeError, "^block_tables must"),
        ({"num_kv_heads": 4}, ValueError, "num_kv_heads"),
        ({"block_size": 32}, ValueError, "block_size"),
        ({"query": torch.zeros(2, 3, 32, dtype=torch.float16)}, ValueError, "query"),
        ({"exp_sum": torch.zeros(3)}, ValueError, "exp_sum"),
        ({"tmp_out": torch.zeros(2, 4, 2, 32)}, TypeError, "tmp_out"),
        ({"key_cache": torch.zeros(8, 2, 32, 8, dtype=torch.float16)}, ValueError, "key_cache"),
    ],
)
def test_a_contradiction_is_named_and_nothing_is_written(change, error, named):
    def make():
        return calls.decode(Inputs("cpu", torch.float16), v2=True)

    assert_refused(vllm.paged_attention_v2, make, change, error, named)


def test_a_call_traces_as_one_graph():
    eager, traced = (calls.write(Inputs("cpu", torch.float16)) for _ in range(2))
    vllm.reshape_and_cache(**eager)
    torch.compile(vllm.reshape_and_cache, fullgraph=True, backend="aot_eager")(**traced)
    assert worst_error(touched_memory(traced, None), touched_memory(eager, None), {})[0] == 0


def raw_arguments(name, inputs):
    mapping = inputs.tensor([[0, 2], [1, 3]], torch.int64)
    if name == "copy_blocks":
        return [inputs.normal(4, 8)], [inputs.normal(4, 8)], mapping
    if name == "swap_blocks":
        return inputs.normal(4, 8), inputs.normal(4, 8), mapping.cpu()
    recording = next(recording for recording in calls.RECORDINGS if recording.name.startswith(f"{name},"))
    values = recording.make(inputs).values()
    # The checker compares whole storages, where the guards' NaN would never be equal.
    return tuple(value.clone().nan_to_num() if isinstance(value, torch.Tensor) else value for value in values)


@pytest.mark.parametrize("name", sorted(set(vllm.__all__) - {"ops"}))
def test_the_raw_op_passes_opcheck(name):
    op = getattr(vllm.ops, name).default
    torch.library.opcheck(
        op, raw_arguments(name, Inputs("cuda" if torch.cuda.is_available() else "cpu", torch.float16))
    )
    renamed = {"exp_sum": "exp_sums", "output": "dst_cache", "input": "src_cache", "kv_dtype": "kv_cache_dtype"}
    parameters = [renamed.get(parameter, parameter) for parameter in inspect.signature(getattr(vllm, name)).parameters]
    assert [argument.name for argument in op._schema.arguments] == parameters
