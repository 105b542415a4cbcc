"""CVaR and χ²-DRO against skfolio, a sort in NumPy and a bisection in PyTorch, all in float32."""

from functools import partial

import jax
import jax.numpy as jnp
import measure
import numpy as np
import torch
import tyro
from estimates import inputs, name
from skfolio.measures import cvar

import ratejax as rj

SHARE, RADIUS = 0.1, 3.0
SHAPES = [(10**4,), (10**5,), (10**6,), (3 * 10**6,), (1000, 256)]


def sorted_cvar(losses, weights):
    if weights is None:  # the shapes here hold a whole number of tail examples, or nearly
        count = SHARE * losses.shape[-1]
        tail = np.sort(losses)[..., -int(np.ceil(count)) :]
        return (tail.sum(-1) - (tail.shape[-1] - count) * tail[..., 0]) / count
    order = np.argsort(losses)[::-1]
    filled = np.minimum(np.cumsum(weights[order], dtype=np.float64) / weights.sum(), SHARE)
    return np.diff(filled, prepend=0) @ losses[order] / SHARE


def sorted_chi2(losses, weights):
    """The closed form on each top set; the largest with no negative weight is the answer."""
    if weights is None:
        x, p = np.sort(losses)[..., ::-1], np.full(losses.shape[-1], 1 / losses.shape[-1])
    else:
        order = np.argsort(losses)[::-1]
        x, p = losses[order], np.float64(weights[order]) / weights.sum()
    mass = np.cumsum(p)
    mean = np.cumsum(p * x, -1) / mass
    variance, slack = np.cumsum(p * x * x, -1) / mass - mean**2, (1 + RADIUS) * mass - 1
    last = np.sum(slack * (mean - x) ** 2 <= np.abs(variance), -1, keepdims=True) - 1
    return np.take_along_axis(mean + np.sqrt(np.abs(variance * slack)), last, -1)[..., 0]


def bisected(power, losses, weights):
    """The least η + ‖(ℓ - η)₊‖/size: CVaR at a power of 1, and χ²-DRO at 2."""

    def mean(x):
        return x.mean(-1, keepdim=True) if weights is None else (x @ weights / total)[None]

    total = None if weights is None else weights.sum()
    low, high = losses.amin(-1, keepdim=True), losses.amax(-1, keepdim=True)
    low = low - (power - 1) * (high - low) / RADIUS**0.5
    for _ in range(16):  # the value is stationary in η, so this gives float32's digits
        middle = (low + high) / 2
        if power == 1:
            rises = mean((losses > middle).float()) > SHARE
        else:
            excess = (losses - middle).relu_()
            rises = (1 + RADIUS) * mean(excess) ** 2 > mean(excess * excess)
        low, high = torch.where(rises, middle, low), torch.where(rises, high, middle)
    moment = mean((losses - middle).relu_() ** power)
    return (middle + (moment / SHARE if power == 1 else ((1 + RADIUS) * moment).sqrt()))[..., 0]


def peers(risk, losses, weights):
    tensors = (x if x is None else torch.from_numpy(x) for x in (losses, weights))
    calls = {
        "sort": partial(sorted_cvar if risk is rj.cvar else sorted_chi2, losses, weights),
        "bisection": partial(bisected, 1 if risk is rj.cvar else 2, *tensors),
    }
    if risk is rj.cvar:
        shares = None if weights is None else weights / weights.sum()
        calls["skfolio"] = partial(cvar, -losses.T, 1 - SHARE, shares)
    return calls


def against_peers(risk, size, shapes):
    heads = "ratejax, ms", "skfolio, ms", "sort, ms", "bisection, ms", "times the fastest"
    others = "with gradient, ms", "`jnp.sum`, ms", "largest difference"
    row = measure.table(f"Jitted `{risk.__name__}`", "losses", "weighted", *heads, *others)

    def ours(losses, size, weights):
        return risk(losses, size, weights=weights)

    value, both = jax.jit(ours), jax.jit(jax.value_and_grad(lambda *x: ours(*x).sum()))
    cases = [(shape, False) for shape in shapes] + [(shape, True) for shape in shapes[:3:2]]
    for shape, weighted in cases:
        losses = inputs(shape, 1)[0]
        weights = np.random.default_rng(1).random(shape, np.float32) if weighted else None
        arrays, calls = jax.device_put((losses, size, weights)), peers(risk, losses, weights)
        error = max(
            np.abs(np.asarray(x()) / np.asarray(value(*arrays)) - 1).max() for x in calls.values()
        )
        own = {"ours": partial(value, *arrays), "both": partial(both, *arrays)}
        own["sum"] = partial(jax.jit(jnp.sum), arrays[0])
        ms = {who: 1e3 * x for who, x in measure.side_by_side(own | calls, budget=0.2).items()}
        times = (ms.get(who, "") for who in ("ours", "skfolio", "sort", "bisection"))
        ratio = min(ms[who] for who in calls) / ms["ours"]
        row(
            name(shape),
            "yes" if weighted else "no",
            *times,
            ratio,
            ms["both"],
            ms["sum"],
            f"{error:.0e}",
        )


def main(quick: bool = False):
    """Print the tables. With --quick, only the smallest size."""
    measure.print_machine("skfolio", "torch")
    for risk, size in (rj.cvar, SHARE), (rj.chi2_dro, RADIUS):
        against_peers(risk, size, SHAPES[:1] if quick else SHAPES)


if __name__ == "__main__":
    tyro.cli(main)
