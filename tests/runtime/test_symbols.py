"""A replay must give what the traced code would have, or refuse."""

import math
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infernel.runtime.plan import ceil_div, clamp, next_power_of_2
from infernel.runtime.symbols import Tape, gcd, replay_of

STEPS = [
    *(operator.add, operator.sub, operator.mul, operator.and_, min, max, gcd, math.gcd),
    lambda a, b: ceil_div(a, b) if b else a,
    lambda a, b: a % b if b > 0 else -a,
    lambda a, b: next_power_of_2(a) + b,
    lambda a, b: clamp(a, 2, 9) * (a == b),
    lambda a, b: math.ceil(1.5 * a) - abs(b),
    lambda a, b: {3: 7}.get(a, b),
    lambda a, b: [a, b][a % 2],
    lambda a, b: a if (a, 1) >= (b, 2) else len(range(clamp(b, 0, 5))),
]
sizes = st.tuples(*[st.integers(0, 6)] * 3)
programs = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=5)


def run(program, inputs):
    values = [*inputs]
    for step, left, right in program:
        values.append(step(values[left % len(values)], values[right % len(values)]))
    return values


def traced_replay(function, *inputs):
    tape = Tape()
    return replay_of(tape, [*map(tape.node_of, function(*map(tape.input, inputs)))])


@settings(max_examples=300)
@given(programs, sizes, st.lists(sizes, min_size=8, max_size=8))
def test_a_replay_equals_the_program_or_refuses(program, traced, others):
    replay = traced_replay(lambda *inputs: run(program, inputs), *traced)
    assert replay(traced) == tuple(run(program, traced))
    for inputs in others:
        assert replay(inputs) in (None, tuple(run(program, inputs)))


def test_a_size_class_serves_all_of_its_counts_and_no_other():
    replay = traced_replay(lambda count: [ceil_div(count, next_power_of_2(count) // 4), count * 3], 100)
    assert [count for count in range(300) if replay([count])] == [*range(65, 129)]
    assert replay([70]) == (3, 210)


@pytest.mark.parametrize("leak", [int, float, hash, range, lambda count: [0] * count, math.sqrt])
def test_a_value_that_escapes_is_fixed(leak):
    replay = traced_replay(lambda count: [count, leak(count) and 1], 5)
    assert (replay([5]), replay([6])) == ((5, 1), None)


def test_arithmetic_that_fails_is_a_refusal():
    assert traced_replay(lambda count, parts: [count // parts], 6, 2)([6, 0]) is None
