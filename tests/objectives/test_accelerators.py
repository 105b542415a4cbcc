"""What a step asks of a GPU or TPU, where a loop waits for the host and a scatter is unordered."""

import re
from collections import Counter

import jax
import numpy as np
import pytest

import ratejax as rj

N = 100_000  # tokens: long enough for every route that a CPU would take to save time
LABELS = jax.ShapeDtypeStruct((N,), np.int32)


def stepped(transform, **options):
    def step(losses, groups):
        value, *rest = transform.update(losses, transform.init(), groups=groups, **options)
        return value, rest

    return step


def remembering(losses, ids):
    transform, logits = rj.gap_transform(N, 3), losses[:, None] * np.arange(3)
    value, *rest = transform.update(losses, transform.init(), logits=logits, ids=ids)
    return value, rest


def alone(objective):
    return lambda *arrays: (objective(*arrays).sum(), None)


STEPS = {
    "fixed λ": (stepped(rj.inverse_rate_transform(lam=0.5, overlap=0.5)), {}),
    "given s": (stepped(rj.inverse_rate_transform(s=0.5, overlap=0.5)), {"while": 1}),
    "regularized_loss": (alone(lambda x, _: rj.regularized_loss(x, s=0.5)), {"while": 1}),
    "tilted risk": (stepped(rj.tilted_risk_transform(lam=0.5)), {}),
    "KL-DRO": (stepped(rj.kl_dro_transform(s=0.5)), {"while": 1}),
    "CVaR": (stepped(rj.cvar_transform(share=0.1)), {"while": 1}),
    "χ²-DRO": (stepped(rj.chi2_dro_transform(radius=1.0)), {"while": 1}),
    "group DRO": (stepped(rj.group_dro_transform(8)), {}),
    "decay": (
        stepped(rj.kl_dro_transform(s=0.5, decay=0.9)),
        {"while": 2, "gather": 1, "scatter": 1},
    ),
    "gap": (remembering, {"gather": 1, "scatter": 1}),
    "log_loss": (alone(lambda x, y: rj.log_loss(x[:, None] * np.arange(3), y)), {"gather": 1}),
    "cross_view_loss": (
        alone(lambda x, y: rj.cross_view_loss(x[:, None] * np.ones((2, 1, 3)), y)),
        {"gather": 1},
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_loops_scatters_gathers_and_sorts(name):
    step, expected = STEPS[name]
    both = jax.jit(jax.value_and_grad(step, has_aux=True))
    traced = both.trace(jax.ShapeDtypeStruct((N,), np.float32), LABELS)
    for platform in "cuda", "tpu":
        module = traced.lower(lowering_platforms=(platform,)).as_text()
        assert (
            Counter(re.findall(r'stablehlo\.(while|scatter|gather|sort)[("]', module)) == expected
        )


@pytest.mark.parametrize("name", ["fixed λ", "group DRO", "gap"])
def test_the_weights_of_a_long_batch_are_kept_from_constant_folding(name):
    step = jax.make_jaxpr(STEPS[name][0])(jax.ShapeDtypeStruct((N,), np.float32), LABELS)
    assert "optimization_barrier" in str(step)
