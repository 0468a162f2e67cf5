"""What the catalogue's samples cannot show: options that exclude each other, and sizes past one tile."""

import pytest
import torch
from drop_in import assert_refused

import infernel
from infernel.compat._ops.extended import apply_rope, write_cache
from infernel.testing.inputs import Inputs
from infernel.testing.ops.cache import table_write


def test_phis_switch_sees_a_position_past_its_first_tile(kernel_device):
    query, positions = torch.ones(8200, 1, 2, device=kernel_device), torch.zeros(8200, dtype=torch.int32)
    positions[-1] = 2
    table = torch.tensor([[1.0, 0], [2, 0], [3, 0], [4, 0]], device=kernel_device)
    apply_rope(query, None, table, positions.to(kernel_device), long_start=1)
    assert query[:, 0, 0].tolist() == [2] * 8199 + [4]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"long_offset": torch.tensor(True)}, "long_offset"),
        ({"long_start": 4, "long_offset": torch.ones(2, dtype=torch.bool)}, "long_offset"),
        ({"long_start": 4, "positions": None}, "long_start"),
        ({"norm_bias": torch.ones(8)}, "norm_bias"),
        ({"norm_weight": torch.ones(4)}, "norm_weight"),
        ({"key": None, "key_out": torch.ones(3, 1, 8)}, "key_out"),
        ({"query_out": torch.ones(3, 1, 8)}, "query_out"),
        ({"cos_sin": (torch.ones(9, 4), torch.ones(9, 3))}, "sin"),
        ({"cos_sin": torch.ones(2, 8), "positions": None}, "cos_sin"),
    ],
)
def test_rope_refuses_options_that_do_not_fit(change, named):
    def make():
        inputs = Inputs("cpu", torch.float32)
        heads = {"query": inputs.normal(3, 2, 8), "key": inputs.normal(3, 1, 8)}
        return heads | {"cos_sin": inputs.normal(9, 8), "positions": inputs.permutation(3)}

    assert_refused(apply_rope, make, change, ValueError, named)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"slots": torch.arange(6)}, "block_table"),
        ({"seq_lens": None}, "seq_lens"),
        ({"prompt_starts": torch.arange(6)}, "prompt_starts"),
        ({"max_length": -1}, "max_length"),
    ],
)
def test_a_write_takes_one_whole_way_of_addressing(change, named):
    assert_refused(write_cache, lambda: table_write(Inputs("cpu", torch.float16)), change, ValueError, named)


def test_the_native_write_asks_only_for_slots():
    with pytest.raises(TypeError, match=r"^slots must be Tensor"):
        infernel.write_cache(*torch.ones(2, 3, 1, 8), *torch.ones(2, 4, 4, 1, 8), None)
