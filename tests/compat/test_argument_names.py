import pytest
import torch

from infernel.compat import ixformer, sgl_kernel

CODES, ONE = torch.zeros(16, 32, dtype=torch.int8), torch.ones(1)
STATE, LOGS = torch.zeros(3, 2, 8), torch.zeros(3, 2)
LATENTS, CACHE, SLOTS = torch.zeros(3, 8), torch.zeros(2, 4, 16), torch.arange(3)


@pytest.mark.parametrize(
    ("name", "function", "arguments"),
    [
        ("scales_b", sgl_kernel.int8_scaled_mm, (CODES, CODES.T, ONE, torch.ones(5), torch.float16)),
        ("out_dtype", sgl_kernel.int8_scaled_mm, (CODES, CODES.T, ONE, ONE, torch.int64)),
        ("s_b", sgl_kernel.merge_state_v2, (STATE, LOGS, STATE, LOGS[:2])),
        ("slot_mapping", ixformer.vllm_concat_and_cache_mla, (LATENTS, LATENTS, CACHE, SLOTS.float(), "auto", None)),
        ("kv_c", ixformer.vllm_concat_and_cache_mla, (STATE, LATENTS, CACHE, SLOTS, "auto", None)),
    ],
)
def test_an_error_uses_the_originals_name(name, function, arguments):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        function(*arguments)
