"""After a warm-up nothing is compiled. Run as a script, it does one check for an H100, on `meta` tensors."""

import ast
import gc
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from batches import BATCHES
from processes import run_python

import infernel
from infernel.models import LanguageModel, random_llama
from infernel.models.checkpoint import decoder_from
from infernel.models.decode_loop import PREFILL_CHUNK, DecodeLoop, Sampling, prefill
from infernel.models.rehearsal import telling_counts
from infernel.testing.inputs import Inputs
from infernel.testing.ops.gemm import awq_gemm

META = torch.device("meta")


def run_check(*arguments):
    pytest.importorskip("triton")
    run_python(__file__, *arguments)


@pytest.mark.parametrize("check", ["interrupted", "two_gpus"])
def test_a_warm_up_leaves_each_gpu_whole_kernels_of_its_own(check):
    run_check(check)


def test_threads_can_parse_while_garbage_has_finalizers():
    run_check("finalizers")


@pytest.mark.parametrize("check", ["every_op", "experts", "four_bits", "llama", "quantized_llama"])
def test_no_compile_key_is_new_after_a_warm_up(check):
    run_check(check)


@pytest.mark.cross_compile
def test_kernels_compile_in_threads_and_strict_mode_refuses_others():
    run_check("real_compiler")


def test_no_op_runs_or_is_checked_during_a_warm_up(device):
    probs, rows, out = (torch.tensor(values, device=device) for values in ([[0.0, 1.0]], [0, 9], [7, 7]))
    draw = partial(infernel.sample_probs, probs, rows=rows, seed=1, out=out)
    with infernel.set_mode(check=True):
        infernel.warm_up(draw)
    assert out.tolist() == [7, 7]
    assert draw().tolist() == [1, 0]


def test_a_staged_copy_does_not_run_during_a_warm_up():
    class OnGpu(torch.Tensor):
        is_cuda = True

    source, ids = torch.ones(2, 3), torch.tensor([0])
    source = source.cuda() if torch.cuda.is_available() else source.as_subclass(OnGpu)
    pageable = torch.zeros(2, 3)
    copy = partial(infernel.copy_blocks, [source], [pageable], ids, ids)
    infernel.warm_up(copy)
    assert not pageable.any()
    copy()
    assert pageable.tolist() == [[1] * 3, [0] * 3]


def test_a_bad_argument_is_named():
    with pytest.raises(TypeError, match="work must"):
        infernel.warm_up([])
    with pytest.raises(ValueError, match="max_batch must"):
        LanguageModel(None, None, frozenset()).warm_up(0)


@pytest.mark.gpu
def test_a_model_decodes_in_strict_mode_after_a_warm_up():
    from tiny_models import tiny_model

    # A short context and one sequence, which need few kernels.
    decoder = decoder_from(tiny_model("mistral", max_position_embeddings=8).bfloat16(), torch.device("cuda"))
    with patch("infernel.models.rehearsal.SAMPLINGS", []):
        assert LanguageModel(decoder, None, frozenset()).warm_up(1) > 0
    with infernel.set_mode(strict=True):
        cache = decoder.allocate_cache([8])
        loop = DecodeLoop(decoder, cache, [5], prefill(decoder, cache, [[1, 2, 3, 4, 5]]))
        loop.step()
        loop.step()
        with pytest.raises(RuntimeError, match="would compile rms_norm_kernel"):
            infernel.rms_norm(loop.logits, loop.logits[0], weight_offset=0.375)
    assert loop.logits.isfinite().all()


def every_op():
    for batch in BATCHES:
        print(batch.function.__name__, flush=True)

        def call(counts, batch=batch):
            for count in counts:
                batch.function(**batch.arguments(META, count))

        infernel.warm_up(partial(call, telling_counts(256)))
        with infernel.set_mode(strict=True):
            call([6, 7, 12, 24, 31, 48, 66, 67, 96, 132, 133, 192, 255])


def experts():
    """At these sizes the tiles' height and width would change at different counts."""
    weight, offsets = torch.empty(16, 768, 4096, dtype=torch.float16, device=META), torch.empty(17, device=META).int()

    def call(counts):
        for count in counts:
            infernel.grouped_matmul(weight.new_empty(count, 4096), weight, offsets)

    infernel.warm_up(partial(call, telling_counts(4096)))
    with infernel.set_mode(strict=True):
        call(range(3, 4096, 37))


def four_bits():
    """For a narrow weight the tiles and the split of K change within most doublings."""
    arguments = awq_gemm(Inputs(META, torch.float16), (1, 1280, 8192))

    def call(counts):
        for count in counts:
            infernel.awq_matmul(**arguments | {"x": arguments["x"].new_empty(count, 8192), "out": None})

    infernel.warm_up(partial(call, telling_counts(4096)))
    with infernel.set_mode(strict=True):
        call([*range(1, 70), *range(70, 4096, 37)])


def serve(decoder, batches, contexts, token_counts):
    """A decode step for each batch size, and a prefill for each token count, as the contexts come round."""
    samplings = [Sampling(0.0), Sampling(0.7, seed=2**40), Sampling(1.0, 50), Sampling(1.0, 16, 0.9, 0.1, 16)]
    for index, batch in enumerate(batches):
        context = contexts[index % len(contexts)]
        logits = torch.empty(batch, random_llama.VOCABULARY, dtype=random_llama.DTYPE, device=META)
        cache = decoder.allocate_cache([context] * batch)
        DecodeLoop(decoder, cache, [context - 1] * batch, logits, samplings[index % 4]).step()
    for index, tokens in enumerate(token_counts):
        batch = min(tokens, (1, 2, 3, 1, 16, 256, 5)[index % 7])
        lengths = [(tokens + place) // batch for place in range(batch)]
        cache = decoder.allocate_cache([max(length, contexts[index % len(contexts)]) for length in lengths])
        prefill(decoder, cache, [[0] * length for length in lengths])


def warmed(decoder):
    # The layers are all alike.
    model = LanguageModel(replace(decoder, layers=decoder.layers[:1]), None, frozenset())
    assert model.warm_up() > 0
    return model.decoder


def llama():
    decoder = warmed(random_llama.random_decoder(META))
    # A plan sees a context only as the width of a table, and of rope's.
    contexts = [1, 15, 16, 17, 48, 64, 100, 256, 700, 1024, 2112, 2113, 4096, 9999, 16384, 32767, 32768]
    with infernel.set_mode(strict=True):
        serve(decoder, [*range(1, 257), *[1, 2, 3] * len(contexts)], contexts, [*range(1, 140), *range(140, 4097, 43)])
        prefill(decoder, decoder.allocate_cache([32768]), [[0] * 32768])
        with pytest.raises(RuntimeError, match="strict mode: this call would compile rms_norm_kernel"):
            infernel.rms_norm(decoder.embedding[:, :100], decoder.embedding[0, :100])


@patch("infernel.quant.packing._check_codes", lambda *_: None)  # It reads values.
def quantized_llama():
    for name in "fp8", "int4":
        with patch.object(random_llama, "LAYERS", 1):
            decoder = warmed(random_llama.random_decoder(META, name))
        with infernel.set_mode(strict=True):
            serve(decoder, range(1, 257, 11), [16, 32768], range(100, PREFILL_CHUNK, 128))


def norms(*widths):
    return [infernel.rms_norm(torch.empty(3, n, device=META), torch.empty(n, device=META)) for n in widths]


def interrupted():
    """More kernels are asked for than there are threads, so some have not begun when the work fails."""
    widths, has_failed = range(1, 40), threading.Event()
    triton.compiler.compile = lambda *_, **__: (has_failed.wait() and time.sleep(0.01)) or SimpleNamespace()

    def work():
        norms(*widths)
        has_failed.set()
        raise KeyError

    with pytest.raises(KeyError):
        infernel.warm_up(work)
    assert infernel.warm_up(partial(norms, *widths)) > 0
    with infernel.set_mode(strict=True):
        norms(*widths)


def two_gpus():
    from infernel.norm.rms_kernel import rms_norm_kernel

    def work():
        for index in 0, 1:
            with patch.object(type(triton.runtime.driver.active), "get_current_device", return_value=index):
                # Another eps makes it another call, as a tensor on another GPU would.
                infernel.rms_norm(torch.empty(3, 8, device=META), torch.empty(8, device=META), index / 2)

    assert infernel.warm_up(work) == 2
    (first,), (second,) = (rms_norm_kernel.device_caches[index][0].values() for index in (0, 1))
    assert first is not second


def finalizers():
    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            time.sleep(0.001)

    def parse(depth):
        return parse(depth - 1) if depth else ast.parse("x = [a + b]\n" * 1000)

    def compile_with_garbage(*_, **__):
        for depth in range(10):
            Cycle()
            parse(depth)
        return SimpleNamespace()

    with patch("triton.compiler.compile", compile_with_garbage), patch("os.cpu_count", lambda: 4):
        assert infernel.warm_up(partial(norms, 32, 48, 64, 80)) == 4
    assert gc.isenabled()


def real_compiler():
    assert infernel.warm_up(partial(norms, 32, 48, 64, 32)) == 3
    assert infernel.warm_up(partial(norms, 48)) == 0
    with infernel.set_mode(strict=True):
        norms(32, 48, 64)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="would compile rms_norm_kernel"):
                norms(80)
        assert infernel.warm_up(partial(norms, 80)) == 1
        norms(80)


if __name__ == "__main__":
    import triton.compiler

    from infernel.testing.cross_compile import TARGETS, pretending

    if sys.argv[1] != "real_compiler":
        # Triton still makes and looks up its keys.
        triton.compiler.compile = lambda *_, **__: SimpleNamespace()
    with pretending(TARGETS["sm_90"]):
        globals()[sys.argv[1]]()
