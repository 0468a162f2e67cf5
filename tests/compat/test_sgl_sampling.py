"""SGLang's sampling, grammar and speculative calls, on cases small enough to work out by hand."""

from functools import partial

import pytest
import torch

from infernel.compat.sgl_kernel import grammar, sampling, speculative, top_k
from infernel.compat.sgl_kernel._ops import RAW

PROBS = [0.125, 0.5, 0.0625, 0.125, 0.1875]
CHILDREN, SIBLINGS = [1, 3, 4, 5, -1, -1], [-1, 2, -1, -1, -1, -1]
UNTOUCHED = -7


def int32(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def kept(*tokens):
    mass = sum(PROBS[token] for token in tokens)
    return [prob / mass if token in tokens else 0.0 for token, prob in enumerate(PROBS)]


def stream_of(device):
    return torch.cuda.current_stream().cuda_stream if device.type == "cuda" else 0


def test_renormalising_keeps_ties_together(device):
    probs = torch.tensor([PROBS] * 4, device=device)
    by_count = sampling.top_k_renorm_prob(probs.bfloat16(), torch.tensor([3, 0, 2**30, 2], device=device))
    torch.testing.assert_close(by_count.cpu(), torch.tensor([kept(0, 1, 3, 4), kept(1), PROBS, kept(1, 4)]))
    RAW.ops.top_p_renorm_probs(probs, probs, torch.tensor([0.75, 0.5, 1.0, 0.0], device=device), 0.0)
    torch.testing.assert_close(probs.cpu(), torch.tensor([kept(0, 1, 3, 4), kept(1), PROBS, kept(1)]))


def test_the_wrappers_and_raw_ops_renormalise_alike():
    probs, result = torch.tensor([PROBS]), torch.empty(1, 5)
    RAW.ops.top_k_renorm_probs(probs, result, None, 2)
    torch.testing.assert_close(result, torch.tensor([kept(1, 4)]))
    torch.testing.assert_close(sampling.top_p_renorm_prob(probs.half(), 0.6), result)


def raw(name, *settings):
    def run(probs, indices, generator):
        output = torch.empty(len(indices), dtype=torch.int32)
        getattr(RAW.ops, name)(probs, output, indices, *settings, True, generator)
        return output

    return run


@pytest.mark.parametrize(
    ("sampler", "tokens"),
    [
        (partial(sampling.top_p_sampling_from_probs, top_p=0.75), {0, 1, 3, 4}),
        (partial(sampling.min_p_sampling_from_probs, min_p=0.25), {0, 1, 3, 4}),
        (partial(sampling.top_k_top_p_sampling_from_probs, top_k=2, top_p=0.7), {1}),
        (partial(sampling.top_k_top_p_sampling_from_probs, top_k=2, top_p=0.7, filter_apply_order="joint"), {1, 4}),
        (raw("top_p_sampling_from_probs", None, 0.5), {1}),
        (raw("min_p_sampling_from_probs", None, 0.3), {1, 4}),
        (raw("top_k_top_p_sampling_from_probs", None, 2.9, None, 0.7), {1, 4}),
    ],
)
def test_samplers_draw_the_kept_tokens_from_their_generator(sampler, tokens):
    generator = torch.Generator().manual_seed(1)
    draw = partial(sampler, torch.tensor([PROBS]), indices=int32([0] * 300), generator=generator)
    first, second = draw(), draw()
    assert first.dtype == torch.int32
    assert set(first.tolist()) == tokens
    assert torch.equal(first, second) == (len(tokens) == 1)
    generator.manual_seed(1)
    assert torch.equal(draw(), first)


def test_a_generator_on_the_kernels_device_is_used(kernel_device):
    probs, generator = torch.full((3, 500), 0.002, device=kernel_device), torch.Generator(kernel_device)
    draws = [sampling.min_p_sampling_from_probs(probs, 0.1, generator=generator.manual_seed(s)) for s in (1, 1, 2)]
    assert draws[0].tolist() == draws[1].tolist() != draws[2].tolist()


def test_which_threshold_a_draw_reads():
    """Token 0 is barely the likeliest, so a strict threshold always gives it and a loose one almost never."""
    probs = torch.full((2, 5000), 1 / 5001)
    probs[:, 0] *= 2
    torch.manual_seed(0)

    def is_strict(sampler, thresholds, indices):
        return (sampler(probs, torch.tensor(thresholds), int32(indices)) == 0).tolist()

    by_mass, by_ratio = sampling.top_p_sampling_from_probs, sampling.min_p_sampling_from_probs
    assert is_strict(by_mass, [0.0, 1.0], [1, 0]) == [False, True]
    assert is_strict(by_ratio, [1.0, 0.0], [1, 0]) == [True, False]
    assert is_strict(by_ratio, [1.0, 0.0], [1, 0, 0]) == [False, True, True]
    assert is_strict(by_mass, [0.0, 1.0, 0.0], [1, 0, 0]) == [True, False, True]
    with pytest.raises(ValueError, match="top_p must"):
        is_strict(by_mass, [0.5] * 4, [1, 0, 0])


def test_samplers_refuse_nan_on_request_and_an_unknown_order():
    probs = torch.tensor([[torch.nan, 0.5]])
    assert sampling.top_p_sampling_from_probs(probs, 0.5).item() == 1
    with pytest.raises(ValueError, match="NaN"):
        sampling.top_p_sampling_from_probs(probs, 0.5, check_nan=True)
    with pytest.raises(ValueError, match="filter_apply_order"):
        sampling.top_k_top_p_sampling_from_probs(probs, 1, 0.5, filter_apply_order="top_p_first")


def test_fast_topk():
    values = torch.tensor([[1.0, 7.0, 7.0, 3.0], [4.0, 0.0, 9.0, 5.0]])
    assert top_k.fast_topk(values, 1, -1).indices.tolist() == [[1], [2]]
    assert top_k.fast_topk(values, 2, 1).values.tolist() == [[7, 7], [9, 5]]


def test_the_bitmask_reads_the_low_bit_first(device):
    bitmask, logits = int32([-2147483643, 2], device), torch.zeros(3, 40, device=device)
    RAW.ops.apply_token_bitmask_inplace_cuda(logits[0], bitmask)
    grammar.ApplyTokenBitmaskInplace(logits, bitmask.repeat(3, 1), [2])
    grammar.apply_token_bitmask_inplace_cuda(logits, bitmask.repeat(3, 1), [])
    allowed = [(row == 0).nonzero().flatten().tolist() for row in logits]
    assert allowed == [[0, 2, 31, 33], list(range(40)), [0, 2, 31, 33]]


def test_build_tree(device):
    tensor = partial(torch.tensor, device=device)
    mask = torch.ones(48, dtype=torch.bool, device=device)
    positions, *links = torch.full((4, 1, 6), UNTOUCHED, device=device)
    inputs = tensor([[-1, 0, 1, 2, 4]]), tensor([[0, 1, 2, 4, 6]]), tensor([2])
    RAW.ops.build_tree_kernel_efficient(*inputs, mask, positions[0], *links, 2, 3, 6)
    assert positions.tolist() == [[2, 3, 3, 4, 4, 5]]
    assert [link[0].tolist() for link in links] == [list(range(6)), CHILDREN, SIBLINGS]
    rows = ["".join(map(str, row)) for row in mask.view(6, 8).int().tolist()]
    assert rows == ["11100000", "11110000", "11101000", "11110100", "11101010", "11110101"]


def test_a_tree_of_depth_1_has_an_empty_float_parent_list(device):
    mask = torch.ones(9, dtype=torch.bool, device=device)
    positions, *links = torch.full((4, 1, 3), UNTOUCHED, device=device)
    inputs = torch.empty(1, 0, device=device), torch.tensor([[0, 1]], device=device), torch.tensor([0], device=device)
    speculative.build_tree_kernel_efficient(*inputs, mask, positions[0], *links, 2, 1, 3)
    assert [link[0].tolist() for link in links] == [[0, 1, 2], [1, -1, -1], [-1, 2, -1]]


def walk(device):
    outputs = [torch.full(shape, UNTOUCHED, dtype=torch.int32, device=device) for shape in ((6,), (1, 4), (1,))]
    return outputs, torch.tensor([[[0, 1, 2, 3, 0, 2]], [list(range(6))], [CHILDREN], [SIBLINGS]], device=device)


def written(outputs):
    return [[None if value == UNTOUCHED else value for value in output.flatten().tolist()] for output in outputs]


def test_verify_tree_greedy(device):
    outputs, tree = walk(device)
    RAW.ops.verify_tree_greedy(*outputs, *tree, torch.tensor([[2, 3, 0, 1, 3, 1]], device=device), stream_of(device))
    assert written(outputs) == [[2, None, 0, None, 3, None], [0, 2, 4, None], [2]]


def test_tree_sampling(device):
    outputs, tree = walk(device)
    target = torch.tensor([0.25, 0.25, 0.375, 0.125], device=device).repeat(1, 6, 1)
    draft = torch.zeros_like(target)
    coins = torch.tensor([[0.5, 0, 0.75, 0, 0, 0]], device=device), torch.tensor([0.5], device=device)
    RAW.ops.tree_speculative_sampling_target_only(
        *outputs, *tree, *coins, target, draft, 1.0, 1.0, True, stream_of(device)
    )
    assert written(outputs) == [[2, None, 2, None, None, None], [0, 2, None, None], [1]]
    assert draft.nonzero().tolist() == [[0, 0, 1], [0, 2, 0]]
    assert draft.sum() == 0.5
    with pytest.raises(ValueError, match=r"^threshold_acc must"):
        speculative.tree_speculative_sampling_target_only(*outputs, *tree, *coins, target, draft, threshold_acc=1.5)


def test_segment_packbits(device):
    x = torch.tensor([1, 0, 1, 1, 1, 0, 0, 0, 0, 0, 1, 0, 1], dtype=torch.bool, device=device)
    y = torch.full((4,), 9, dtype=torch.uint8, device=device)
    RAW.ops.segment_packbits(x, int32([0, 3, 13, 99], device), int32([0, 1, 3, 3], device), y, 2, stream_of(device))
    assert y.tolist() == [5, 131, 2, 9]


@pytest.mark.gpu
def test_a_raw_op_runs_on_the_stream_it_is_given():
    """Only work on the capturing stream is replayed."""
    x, y = torch.ones(8, dtype=torch.bool, device="cuda"), torch.zeros(1, dtype=torch.uint8, device="cuda")
    starts, capturing, other = int32([0, 8], "cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    speculative.segment_packbits(x, starts, starts, y, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=capturing), torch.cuda.stream(other):
        RAW.ops.segment_packbits(x, starts, starts, y, 1, capturing.cuda_stream)
    y.zero_()
    graph.replay()
    assert y.item() == 255
