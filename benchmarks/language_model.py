"""Objectives on a byte-level language model that underfits. It prints results/language.csv.

The text is the source of Python's standard library, so it differs a little between releases.
"""

import sysconfig
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from flax import nnx

import ratejax as rj

WIDTH, CONTEXT, BATCH, TRAIN_BYTES, TEST_BYTES = 64, 64, 32, 300 * 1024, 100 * 1024
OBJECTIVES = {
    "mean": lambda key: rj.tilted_risk_transform(lam=0.0),
    "gap": lambda key: rj.gap_transform(TRAIN_BYTES, 256, key=key),
    "inverse-rate": lambda key: rj.inverse_rate_transform(lam=0.5, overlap=0.5),
}


def text():
    """Training and test bytes: random kilobytes of the same files."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    data = np.frombuffer(b"".join(x.read_bytes() for x in files), np.uint8)
    pieces = np.random.default_rng(0).permutation(
        data[: len(data) // 1024 * 1024].reshape(-1, 1024)
    )
    return np.split(np.int32(pieces.ravel()[: TRAIN_BYTES + TEST_BYTES]), [TRAIN_BYTES])


class Block(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = (nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.first(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.relu(self.up(self.second(x))))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.byte, self.place = (nnx.Embed(n, WIDTH, rngs=rngs) for n in (256, CONTEXT))
        head = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, 256, rngs=rngs)
        self.layers = nnx.Sequential(Block(rngs), Block(rngs), *head)

    def __call__(self, tokens):
        return self.layers(self.byte(tokens) + self.place(jnp.arange(CONTEXT)[None]))


def run(objective, seed, epochs, train, test):
    graph, params = nnx.split(Transformer(nnx.Rngs(seed)))
    steps = epochs * len(train) // (BATCH * CONTEXT)
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 5e-3, steps // 20, steps))
    transform = OBJECTIVES[objective](jax.random.key(seed))

    def loss(params, state, ids):  # a token's id is its place in the text
        logits = nnx.merge(graph, params)(jnp.asarray(train)[ids - 1])
        losses = rj.log_loss(logits, jnp.asarray(train)[ids])
        return transform.update(losses, state, logits=logits, ids=ids, per="token")[:2]

    @partial(jax.jit, donate_argnums=2)
    def step(params, moments, state, ids):
        grads, state = jax.grad(loss, has_aux=True)(params, state, ids)
        updates, moments = optimizer.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments, state

    carry = params, optimizer.init(params), transform.init()
    for starts in np.random.default_rng(seed).integers(1, len(train) - CONTEXT, (steps, BATCH, 1)):
        carry = step(*carry, starts + np.arange(CONTEXT))
    ids = np.arange(1, len(test) - CONTEXT, CONTEXT)[:, None] + np.arange(CONTEXT)
    logits = nnx.merge(graph, carry[0])(test[ids - 1])
    return rj.metrics(logits.reshape(-1, 256), test[ids].ravel())


def main(seeds: tuple[int, ...] = (1, 2, 3), epochs: int = 6):
    """Train with each objective and seed."""
    print("objective,seed,test_top1,test_nll,test_ece")
    for seed in seeds:
        for objective in OBJECTIVES:
            found = run(objective, seed, epochs, *text())
            print(
                f"{objective},{seed},{found.top1:.5f},{found.nll:.5f},{found.ece:.5f}", flush=True
            )


if __name__ == "__main__":
    tyro.cli(main)
