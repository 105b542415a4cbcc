"""Other estimators of the inverse rate, each beside a control of the same compute and augmentation.

    python benchmarks/ideas.py OUT DATA MODEL SUBSET SEEDS IDEA[,NAME=VALUE...]...

The runs share the trainer's weights, order of examples and first view with the study's own runs.
A control is the same idea with `control=1`: the extra losses enter by their mean, not their rate.
"""

import json
import sys
import time
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import ratejax as rj
from ratejax.data.augment import augment
from ratejax.training import RunConfig, keep_freed_memory
from ratejax.training.devices import DeviceData, replicate
from ratejax.training.loop import run_epoch
from ratejax.training.step import TrainState, normalise
from ratejax.training.trainer import Trainer

RECIPE = {"validation": 5000, "epochs": 80, "evaluate_every": 80, "batch_size": 64}


def cumulant(losses, lam):
    return rj.cgf(losses, lam) / lam


def mean(step, _):
    return step.losses.mean()


def schedule(step, k):
    overlap = k["first"] + (k["last"] - k["first"]) * step.progress
    return rj.regularized_loss(step.losses, lam=k["lam"], overlap=overlap)


def split(step, k):
    return rj.regularized_loss(step.losses, lam=k["lam"], overlap=k["overlap"])


def per_class(step, k):
    """The published objective with each class tilted about its own mean."""
    own = step.labels[None] == jnp.arange(step.logits.shape[1])[:, None]
    share = own.mean(1)
    own |= (share == 0)[:, None]
    tilts = rj.cgf(jnp.broadcast_to(step.losses, own.shape), k["lam"], where=own) / k["lam"]
    return rj.regularized_loss(step.losses, lam=0.0, overlap=k["overlap"]) + jnp.sum(share * tilts)


def with_unseen(step, unseen, k):
    rated = step.losses.mean() + k["strength"] * cumulant(unseen, k["lam"])
    return jnp.where(k["control"], (step.losses.mean() + unseen.mean()) / 2, rated)


def blended_logits(step, k):
    images = step.view(1)
    return step.run((1 - k["blend"]) * images + k["blend"] * jnp.roll(images, 1, 0))


def second_view(step, k):
    return with_unseen(step, rj.log_loss(blended_logits(step, k), step.labels), k)


def both_views(step, k):
    """The second view's rate, on top of the mean over both views."""
    unseen = rj.log_loss(blended_logits(step, k), step.labels)
    return (step.losses.mean() + unseen.mean()) / 2 + k["strength"] * cumulant(unseen, k["lam"])


def across_views(step, k):
    """The cumulant over each example's views, for labels drawn from the model's own prediction."""
    logits = jnp.stack([step.logits, blended_logits(step, k)])
    losses = -jax.nn.log_softmax(logits)
    predicted = jax.lax.stop_gradient(jnp.exp(-losses).mean(0))
    spread = jnp.sum(predicted * rj.cgf(losses, k["lam"], axis=0), -1).mean() / k["lam"]
    return rj.log_loss(logits, step.labels).mean() + k["strength"] * spread


def perturbed(step, k):
    """Losses after the fit to this batch is undone by a step uphill."""
    return with_unseen(step, rj.log_loss(step.run(step.view(0), step.uphill), step.labels), k)


def rotation(step, k):
    """A fifth of the examples enter only by their rate, and the fifth changes `turns` times."""
    held = step.indices % 5 == (step.progress * k["turns"]).astype(int) % 5
    held = held.at[0].set(True)
    rated = rj.cgf(step.losses, k["lam"], where=held) / k["lam"]
    extra = jnp.where(k["control"], step.losses.mean(where=held), rated)
    return step.losses.mean(where=~held) + k["strength"] * extra


def margins(step, k):
    """The rate of the label's log-odds, which stay apart after the losses have all reached 0."""
    own = jax.nn.one_hot(step.labels, step.logits.shape[1], dtype=bool)
    against = jax.nn.logsumexp(step.logits, -1, where=~own) - jnp.sum(step.logits, -1, where=own)
    extra = jnp.where(k["control"], jnp.mean(step.logits**2), rj.inverse_rate(against, k["s"]))
    return step.losses.mean() + k["strength"] * extra


IDEAS = {f.__name__: f for f in (mean, schedule, split, per_class, second_view, perturbed)}
IDEAS |= {f.__name__: f for f in (rotation, margins, both_views, across_views)}


class Step:
    """What an idea may read of one step."""

    def __init__(self, program, numbers, examples, state, indices, params, uphill):
        self.program, self.examples, self.state, self.params = program, examples, state, params
        self.key = jax.random.fold_in(jax.random.key(numbers.seed), ~state.step)
        self.indices, self.labels, self.uphill = indices, examples.labels[indices], uphill
        self.progress = state.step / numbers.total_steps
        model = nnx.merge(program.graph, params, state.buffers, copy=True)
        self.logits = model(self.view(0).astype(program.precision))
        self.losses = rj.log_loss(self.logits, self.labels)
        self.buffers = nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.Param)))

    def view(self, number):
        key = jax.random.fold_in(self.key, 100 + number) if number else self.key
        images = augment(key, self.examples.images[self.indices], "crop-flip")
        return normalise(images, self.examples.mean, self.examples.deviation)

    def run(self, images, shift=None):
        params = self.params if shift is None else optax.tree.add(self.params, shift)
        model = nnx.merge(self.program.graph, params, self.state.buffers, copy=True)
        return model(images.astype(self.program.precision))


@partial(jax.jit, static_argnums=(0, 1))
def train_step(idea, program, numbers, examples, state, indices):
    k, at = numbers.settings, partial(Step, program, numbers, examples, state, indices[0])

    def gradient(objective, uphill=None):
        def loss(params):
            step = at(params, uphill)
            value = objective(step)
            return value, (step.buffers, {"objective": value, "train_nll": step.losses.mean()})

        return jax.grad(loss, has_aux=True)(state.params)

    if idea is perturbed:
        # The plain gradient gives the direction, and is reused, so this takes two passes.
        plain, (buffers, log) = gradient(lambda step: step.losses.mean())
        uphill = optax.tree.scale(k["radius"] / optax.tree.norm(plain), plain)

        def rest(step):
            step.losses = jnp.zeros(1)
            return idea(step, k)

        extra, _ = gradient(rest, uphill)
        grads = optax.tree.add_scale(extra, jnp.where(k["control"], 0.5, 1), plain)
    else:
        grads, (buffers, log) = gradient(lambda step: idea(step, k))
    grads = optax.tree.add_scale(grads, numbers.weight_decay, state.params)
    direction, momentum = optax.trace(numbers.momentum, nesterov=True).update(
        grads, optax.TraceState(state.velocity)
    )
    rate = numbers.learning_rate * (1 + jnp.cos(jnp.pi * state.step / numbers.total_steps)) / 2
    params = optax.tree.add_scale(state.params, -rate, direction)
    state = TrainState(state.step + 1, params, buffers, momentum.trace, None)
    return state, jax.tree.map(lambda x: x[None], log)


@cache
def load(source, subset):
    return DeviceData(rj.data.load(source, validation=RECIPE["validation"], subset=subset))


def run(out, config, name, settings):
    data, start = load(config.data, config.subset), time.perf_counter()
    data.train_steps = partial(train_step, IDEAS[name])
    trainer = Trainer(config, data)
    k = {key: np.asarray(x, np.float32) for key, x in ({"control": 0} | settings).items()}
    trainer.numbers = trainer.numbers._replace(settings=replicate(data.mesh, k))
    kept = []
    while not trainer.done:
        trainer.end_epoch(*run_epoch([trainer], lambda _: None))
        if len(trainer.history) > settings.get("average", 1) * config.epochs:
            kept.append(trainer.state.params)
    if kept:
        # Two epochs at a rate of 0 give batch norm the averaged weights' statistics.
        params = jax.tree.map(lambda *x: sum(x) / len(x), *kept)
        trainer.state = trainer.state._replace(params=params)
        trainer.numbers = trainer.numbers._replace(learning_rate=0 * trainer.numbers.learning_rate)
        for _ in range(2):
            run_epoch([trainer], lambda _: None)
        trainer._last_logits.clear()
    out.mkdir(parents=True, exist_ok=True)
    if not trainer.failure:
        _, result = trainer.finish()
        np.savez(out / "logits.npz", **result.logits)
        np.savez(out / "labels.npz", **result.labels)
    done = {"diverged": bool(trainer.failure), "seconds": time.perf_counter() - start}
    (out / "done.json").write_text(json.dumps(done))


if __name__ == "__main__":
    keep_freed_memory()
    out, source, model, subset, seeds, *trials = sys.argv[1:]
    for trial in trials:
        name, *pairs = trial.split(",")
        settings = {key: float(x) for key, x in (pair.split("=") for pair in pairs)}
        for seed in map(int, seeds.split(",")):
            choice = {"data": source, "model": model, "subset": int(subset), "seed": seed}
            folder = Path(out, Path(source).name, model, trial, f"seed{seed}")
            if not (folder / "done.json").exists():
                run(folder, RunConfig(**RECIPE, **choice, precision="bfloat16"), name, settings)
