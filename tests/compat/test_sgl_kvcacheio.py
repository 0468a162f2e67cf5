import pytest
import torch
from drop_in import assert_refused

from infernel.compat import sgl_kernel
from infernel.testing.inputs import Inputs

NAMES = [f"transfer_kv_{scope}_layer{suffix}" for scope in ("per", "all") for suffix in ("", "_mla")]
BACKENDS = pytest.mark.parametrize("io_backend", ["kernel", "direct"])
PLACES = {"cpu": lambda t: t.clone(), "pinned": lambda t: t.pin_memory(), "cuda": lambda t: t.cuda()}
# Pages of 3 slots, none of them aligned.
SOURCE_SLOTS, TARGET_SLOTS = [17, 18, 19, 1, 2, 3], [4, 5, 6, 10, 11, 12]


def transfer(name, io_backend, sources, targets, device):
    """The arguments that move 2 of the 3 layers, or layer 1, of `[keys and values, layers, slots, 2, 9]` pools."""
    layer = 1 if "per" in name else slice(None)
    pools = {"src": sources[0, layer], "dst": targets[0, layer]}
    if "mla" not in name:
        pools = {"src_k": pools["src"], "dst_k": pools["dst"], "src_v": sources[1, layer], "dst_v": targets[1, layer]}
    layers = {"num_layers": 2, "src_layer_offset": 20 * 18, "dst_layer_offset": 13 * 18} if "all" in name else {}
    indices = {"src_indices": torch.tensor(SOURCE_SLOTS, device=device), "dst_indices": torch.tensor(TARGET_SLOTS)}
    return pools | indices | {"io_backend": io_backend, "page_size": 3, "item_size": 18} | layers


def pools():
    inputs = Inputs("cpu", torch.float16)
    return inputs.normal(2, 3, 20, 2, 9).clone(), inputs.normal(2, 3, 13, 2, 9).clone()


def assert_transfers(name, io_backend, source, target, index_device):
    sources, expected = pools()
    placed = PLACES[source](sources), PLACES[target](expected)
    getattr(sgl_kernel, name)(*transfer(name, io_backend, *placed, index_device).values())
    if "cuda" in (source, target):
        torch.cuda.synchronize()
    moved = slice(1 if "mla" in name else 2), slice(1 if "per" in name else 0, 2)
    expected[(*moved, TARGET_SLOTS)] = sources[(*moved, SOURCE_SLOTS)]
    assert torch.equal(placed[1].cpu(), expected)
    assert torch.equal(placed[0].cpu(), sources)


@BACKENDS
@pytest.mark.parametrize("name", NAMES)
def test_transfers(name, io_backend, device):
    assert_transfers(name, io_backend, device.type, device.type, device)


@pytest.mark.gpu
@BACKENDS
@pytest.mark.parametrize("name", ["transfer_kv_all_layer", "transfer_kv_per_layer_mla"])
@pytest.mark.parametrize(
    ("source", "target"), [("pinned", "cuda"), ("cuda", "pinned"), ("cpu", "cuda"), ("cuda", "cpu"), ("cpu", "cpu")]
)
def test_transfers_with_host_memory(name, io_backend, source, target):
    assert_transfers(name, io_backend, source, target, "cuda")


@pytest.mark.gpu
def test_a_large_host_transfer_goes_there_and_back_in_a_graph():
    pool, host = torch.zeros(4, 700, 1024, device="cuda"), torch.zeros(4, 900, 1024, pin_memory=True)
    result, here, there = torch.zeros_like(pool), *(torch.randperm(count, device="cuda")[:700] for count in (700, 900))

    def round_trip():
        sgl_kernel.transfer_kv_all_layer_mla(pool, host, here, there, "kernel", 1, 1024, 4, 700 * 1024, 900 * 1024)
        sgl_kernel.transfer_kv_all_layer_mla(host, result, there, here, "kernel", 1, 1024, 4, 900 * 1024, 700 * 1024)

    round_trip()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        round_trip()
    pool.normal_()
    graph.replay()
    assert torch.equal(result, pool)
    assert torch.equal(host[:, there.cpu()], pool[:, here].cpu())


def test_the_kernel_forms_count_elements_from_the_first(device):
    source, target = torch.arange(80.0, device=device), torch.zeros(48, device=device)
    indices = torch.tensor([[7], [2]], device=device)
    sgl_kernel.ops.transfer_kv_all_layer_mla(source[:40], target.view(6, 8), *indices, 4, 2, 40, 24, 2, 32)
    assert target.tolist() == [0] * 8 + [28, 29, 30, 31] + [0] * 20 + [68, 69, 70, 71] + [0] * 12


def test_the_direct_forms_read_each_pages_first_index_and_follow_strides(device):
    source, target = torch.arange(20.0, device=device)[::2], torch.zeros(6, device=device)
    sgl_kernel.ops.transfer_kv_per_layer_mla_direct(source, target, torch.tensor([7, -5]), torch.tensor([3, 99]), 2)
    assert target.tolist() == [0, 0, 0, 14, 16, 0]


@BACKENDS
def test_no_indices_move_nothing(io_backend, device):
    source, target, none = torch.ones(4, 2, device=device), torch.zeros(4, 2, device=device), torch.arange(0)
    sgl_kernel.transfer_kv_per_layer_mla(source, target, none, none, io_backend, 16, 2)
    assert not target.any()


@pytest.mark.parametrize(
    ("io_backend", "change", "error", "named"),
    [
        ("kernel", {"io_backend": "dma"}, ValueError, "io_backend"),
        ("kernel", {"item_size": 0}, ValueError, "item_size"),
        ("kernel", {"dst_layer_offset": 10**6}, ValueError, "dst_layer_offset"),
        ("kernel", {"dst_v": torch.zeros(3, 13, 2, 9)}, TypeError, "destinations"),
        ("kernel", {"dst_indices": torch.arange(5)}, ValueError, "dst_indices"),
        ("direct", {"page_size": 4}, ValueError, "page_size"),
        ("direct", {"num_layers": 4}, ValueError, "num_layers"),
        ("direct", {"dst_v": torch.zeros(3, 13, 2, 8).half()}, ValueError, "destinations"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(io_backend, change, error, named):
    name = "transfer_kv_all_layer"
    assert_refused(getattr(sgl_kernel, name), lambda: transfer(name, io_backend, *pools(), "cpu"), change, error, named)


@pytest.mark.parametrize("suffix", ["", "_direct"])
@pytest.mark.parametrize("name", NAMES)
def test_the_raw_op_passes_opcheck(name, suffix):
    op = getattr(sgl_kernel.ops, name + suffix).default
    given = transfer(name, None, *pools(), "cpu") | {"block_quota": 2, "num_warps_per_block": 32}
    arguments = [given[argument.name] for argument in op._schema.arguments]
    torch.library.opcheck(op, tuple(x.clone() if isinstance(x, torch.Tensor) else x for x in arguments))
