"""What transforms, microbatches, sketches and vmap over runs cost."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import measure
import numpy as np
import training
import tyro
from flax import nnx

import ratejax as rj
from ratejax.training import keep_freed_memory

TRANSFORMS = {
    "fixed λ": {"lam": 0.5},
    "solved λ*": {"s": 0.5},
    "soft grid of 512": {"s": 0.5, "method": rj.Grid(np.geomspace(0.01, 100, 512), 0.01)},
    "running λ*": {"s": 6.0, "decay": 0.99},
}


def transforms(batch_size):
    keep_freed_memory()
    step = training.ratejax_trainer("resnet20", *training.random_examples(batch_size), batch_size)
    every = {k: rj.inverse_rate_transform(overlap=0.5, **x) for k, x in TRANSFORMS.items()}
    every |= {
        "KL-DRO": rj.kl_dro_transform(s=0.1),
        "tilted risk": rj.tilted_risk_transform(lam=0.5),
    }
    losses, calls = jax.random.exponential(jax.random.key(0), (batch_size,)), {"step": step}
    for name, transform in every.items():
        update = jax.value_and_grad(rj.transformed_loss(lambda x, _: x, transform), has_aux=True)
        update, state = jax.jit(update), transform.init()
        for i in range(20):
            (_, (state, _)), _ = update(losses * (1 + i / 100), None, state)
        calls[name] = partial(update, losses, None, state)
    times = measure.side_by_side(calls)
    title = (
        f"A transform's value, gradient and diagnostics; ResNet-20's step is {times['step']:.3g} s"
    )
    row = measure.table(title, "transform", "ms", "% of the step")
    for name in every:
        row(name, 1e3 * times[name], 100 * times[name] / times["step"])


def microbatches(name, batch_size, counts):
    model = rj.models.create(name, num_classes=10, rngs=nnx.Rngs(0))
    model.eval()
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    batch = jax.device_put(training.random_examples(batch_size))

    def losses(params, batch):
        return rj.log_loss(nnx.merge(graph, params, rest)(batch[0] / 64 - 2), batch[1])

    def objective(losses, _):
        return rj.regularized_loss(losses, lam=0.5, overlap=0.5)

    ways = {1: jax.value_and_grad(lambda *x: objective(losses(*x), None))}
    ways |= {count: rj.microbatched_value_and_grad(losses, objective, count) for count in counts}
    ways = {count: jax.jit(way).lower(params, batch).compile() for count, way in ways.items()}
    times = measure.side_by_side(
        {k: partial(way, params, batch) for k, way in ways.items()}, rounds=2
    )
    return [
        (k, x.memory_analysis().temp_size_in_bytes / 1e6, 1e3 * times[k]) for k, x in ways.items()
    ]


def stream(total, chunk=10**6):
    """Losses a second, peak memory after a tenth and after all, and the inverse rate's error."""
    pool = jax.random.exponential(jax.random.key(0), (10, chunk))
    chunks, add = list(pool), jax.jit(lambda seen, losses: rj.merge(seen, rj.sketch(losses)))
    seen = jax.block_until_ready(add(rj.Sketch.empty(), chunks[0]))
    start, early = time.perf_counter(), None
    for i in range(1, total // chunk):
        seen = jax.block_until_ready(add(seen, chunks[i % 10]))
        early = measure.peak_gigabytes() if i == total // chunk // 10 else early
    speed, late = (total - chunk) / (time.perf_counter() - start), measure.peak_gigabytes()
    s = jnp.geomspace(1e-4, 10, 20)
    error = jnp.abs(rj.inverse_rate(seen, s) / rj.inverse_rate(pool, s, axis=None) - 1).max()
    return speed / 1e6, early, late, f"{error:.0e}"


def main(quick: bool = False):
    """Print the tables. With --quick, at a small size."""
    measure.print_machine("flax")
    size = 16 if quick else 256
    measure.in_new_process(transforms, size)
    row = measure.table("Microbatches", "model", "batch", "microbatches", "scratch MB", "ms")
    for name, batch_size in [("mlp", 16 * size)] + ([] if quick else [("small_cnn", size)]):
        for cells in measure.in_new_process(microbatches, name, batch_size, [4, 16]):
            row(name, batch_size, *cells)
    heads = "million losses/s", "peak GB after a tenth", "peak GB at the end", "largest error"
    row = measure.table("Streaming into a sketch", "losses", *heads)
    row(f"{(total := 10**7 if quick else 10**9):,}", *measure.in_new_process(stream, total))


if __name__ == "__main__":
    tyro.cli(main)
