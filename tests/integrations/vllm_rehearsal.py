"""Back ends that note which kernels an engine's calls would compile on an H100."""

from catalogue_cases import H100

from infernel.runtime.backend import NOT_RUN, DryRun, TorchBackend
from infernel.runtime.call import tensors_in


def compile_keys(call):
    """What Triton would tell each launch's kernel by."""
    from infernel.runtime import template as slots

    plan = slots.Template(call, H100)
    buffers = [(x.dtype, x.data_ptr() % 16 == 0) for x in tensors_in(vars(call).values())]
    buffers += [(dtype, True) for _, dtype in plan.scratch]

    def key(value, is_specialised=True):
        value = plan.numbers[value.index] if isinstance(value, slots.NumberSlot) else value
        if isinstance(value, slots.BufferSlot | slots.DescriptorSlot):
            return buffers[getattr(value, "buffer", value).index]
        if type(value) is int:
            return is_specialised and slots._specialisation(value, 0)
        return tuple(map(key, value)) if isinstance(value, tuple) else type(value) is float or repr(value)

    for kernel, _, arguments, options in plan.steps:
        pairs = zip(slots._parameters(kernel.fn, slots._unspecialised(kernel)), arguments, strict=True)
        parts = (repr(value) if is_constant else key(value, special) for (_, is_constant, special), value in pairs)
        yield kernel.fn.__name__, repr(options), *parts


class Rehearsal(DryRun):
    def __init__(self):
        super().__init__()
        self.keys = set()

    def prepare(self, call):
        self.keys.update(compile_keys(call))
        return NOT_RUN


class Traffic:
    def __init__(self):
        self.keys = set()

    def prepare(self, call):
        self.keys.update(compile_keys(call))
        return TorchBackend().prepare(call)


def assert_rehearsed(traffic, rehearsal):
    missed = traffic.keys - rehearsal.keys
    assert not missed, f"{sorted(key[0] for key in missed)}, such as {min(missed, key=str)}"
