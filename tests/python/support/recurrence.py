"""The gated delta rule, token by token. Transformers computes it in chunks, and in float32."""

import contextlib
import sys
from unittest import mock

import torch


def _unit_heads(x):
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def delta_rule(queries, keys, values, g, beta, **_):
    """Of one sample, in the type of the values. Tensors are [1, tokens, heads, ...]."""
    group = values.shape[2] // keys.shape[2]
    queries, keys = (_unit_heads(x[0]).repeat_interleave(group, 1) for x in (queries, keys))
    decays = g[0].to(values.dtype).exp()
    state = values.new_zeros(*keys.shape[1:], values.shape[-1])
    outputs = []
    for query, key, value, decay, strength in zip(
        queries, keys, values[0], decays, beta[0], strict=True
    ):
        state = decay[:, None, None] * state
        change = strength[:, None] * (value - torch.einsum("hkv,hk->hv", state, key))
        state = state + key[:, :, None] * change[:, None, :]
        outputs.append(torch.einsum("hkv,hk->hv", state, query) * len(key[0]) ** -0.5)
    return torch.stack(outputs)[None], None


@contextlib.contextmanager
def in_place_of_chunks(model):
    """Makes a hybrid model of Transformers compute with `delta_rule`."""
    module = sys.modules[type(model.get_decoder()).__module__]
    with mock.patch.object(module, "torch_chunk_gated_delta_rule", wraps=delta_rule) as rule:
        yield
    assert rule.called
