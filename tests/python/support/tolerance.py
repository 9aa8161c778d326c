"""How far longtune may be from its references. Tensors are compared by relative norm."""

import torch

# Float32 against Transformers and PEFT in float64.
LOSS = 1e-5
GRADIENT = 1e-4

# After several steps. Adam and RMSprop divide by each element's own gradient, so an element near
# zero brings its large relative error into the update undamped.
LATER_LOSS = 1e-4
UPDATE = 1e-3

# Against TRL on the real model, both in float32.
TRL_LOSS = 1e-3

# One rounding to bfloat16 errs by up to 2^-8. In the loss, they average out over tokens.
BFLOAT16_ROUNDING = 2**-8
BFLOAT16_LOSS = BFLOAT16_ROUNDING

# A gradient's error in bfloat16, over that of Transformers and PEFT in bfloat16.
BFLOAT16_ERROR_RATIO = 2

# Between two runs on a GPU, where another order of a sum can tip later roundings. Adam's update is
# far more sensitive to them than the gradient is; lost moments would change it by half.
GPU_UPDATE = 0.05

# The same few operations in float32, in another order.
FLOAT32_ROUNDING = 1e-6

# Growth of the process against growth of the plan.
PROCESS_GROWTH = 0.03


def relative_error(got, expected):
    return float(torch.dist(got.double(), expected.double()) / expected.double().norm())


def assert_tensors_close(got, expected, tolerance):
    """Bounds every tensor by itself. NaN fails, and so does an expected tensor of zeros."""
    assert got.keys() == expected.keys()
    errors = {name: relative_error(got[name], expected[name]) for name in expected}
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}


def assert_as_close_as(got, peer, expected):
    """Bounds every tensor's error by the peer's, and returns the worst ratio of the two."""
    assert got.keys() == expected.keys()
    ratios = {
        name: relative_error(got[name], exact) / relative_error(peer[name], exact)
        for name, exact in expected.items()
    }
    assert {name: r for name, r in ratios.items() if not r <= BFLOAT16_ERROR_RATIO} == {}
    return max(ratios.values())


def assert_same_bits(got, expected):
    assert got.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(got[name], expected[name])] == []
