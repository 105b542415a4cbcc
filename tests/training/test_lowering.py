"""What a training step asks of an accelerator, read from its program without one."""

import re
from collections import Counter

import jax
import numpy as np
import pytest
from flax import nnx

import ratejax as rj
from ratejax.models import layers
from ratejax.training import RunConfig
from ratejax.training.assembly import assemble
from ratejax.training.devices import DeviceData

IMAGES = np.random.default_rng(0).integers(256, size=(16, 8, 8, 3), dtype=np.uint8)
DATA = DeviceData(rj.data.from_arrays((IMAGES, np.arange(16) % 3)))


@pytest.mark.parametrize(
    ("objective", "collectives"),
    [("mean", {"all-reduce": 3}), ("inverse-rate", {"all-reduce": 3, "all-gather": 1})],
)
def test_a_step_has_no_loop_or_scatter_and_few_gathers(objective, collectives, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    rngs = nnx.Rngs(0)
    body = layers.ConvNorm(3, 4, 3, rngs), layers.max_pool, layers.global_average
    model = nnx.Sequential(*body, layers.Dense(4, 3, rngs))
    config = RunConfig(objective=objective, augmentation="crop-flip", batch_size=16)
    run = assemble(config, DATA, model=model)
    step = DATA.train_steps.trace(run.program, DATA.examples, run.state, run.batches())
    for platform in "cuda", "tpu":
        text = step.lower(lowering_platforms=(platform,)).as_text()
        assert not re.findall(r"stablehlo\.(while|\w*scatter|sort|optimization_barrier)", text)
        # The batch's images, the crop's rows and columns, the labels, and the labels' logits.
        slices = re.findall(r"slice_sizes = array<i64: ([\d, ]+)>", text)
        assert sorted(slices) == ["1", "1, 1", "1, 1, 8, 3", "1, 8, 1, 3", "1, 8, 8, 3"]
    # Batch norm sums once in each direction, and all gradients share a sum. Losses are gathered.
    text = step.lower().compile().as_text()
    assert (
        Counter(re.findall(r" (all-[a-z-]+|collective-\w+|reduce-scatter)\(", text)) == collectives
    )
