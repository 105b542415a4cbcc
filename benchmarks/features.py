"""Each function of the losses, through each way of calling it, on a small and a large sample."""

from functools import partial

import jax
import jax.numpy as jnp
import measure
import numpy as np
import tyro

import ratejax as rj

ROWS = 8  # under vmap
S = np.float32([0.01, 0.1, 1.0])
KEY = jax.random.key(0)
GROUP_DRO = rj.group_dro_transform(num_groups=16, step_size=0.01)


def own_curve(losses, s):
    return losses.mean() + s * losses.std()


# Functions of one model's losses, another's and their groups; and the transformations they take.
ALL, NO_GRADIENT, EAGER = ("jit", "vmap", "grad"), ("jit", "vmap"), ()
FEATURES = {
    "inverse_rate": (lambda x, y, g: rj.inverse_rate(x, S), ALL),
    "tilt": (lambda x, y, g: rj.tilt(x, s=S).lam, ALL),
    "cvar": (lambda x, y, g: rj.cvar(x, 0.1), ALL),
    "chi2_dro": (lambda x, y, g: rj.chi2_dro(x, 3.0), ALL),
    "group_means": (lambda x, y, g: rj.group_means(x, g, 64)[0], ALL),
    "group_dro_transform": (
        lambda x, y, g: GROUP_DRO.update(x, GROUP_DRO.init(), groups=g % 16)[0],
        ALL,
    ),
    "regularized_loss": (lambda x, y, g: rj.regularized_loss(x, lam=0.5, overlap=0.5), ALL),
    "sketch and merge": (lambda x, y, g: rj.merge(rj.sketch(x), rj.sketch(y)), NO_GRADIENT),
    "effective_size": (lambda x, y, g: rj.effective_size(x, S, tail="upper"), ALL),
    "selection_gap": (lambda x, y, g: rj.selection_gap(x, 20), ALL),
    "examples_needed": (lambda x, y, g: rj.examples_needed(x, y), NO_GRADIENT),
    "least_parameters": (lambda x, y, g: rj.least_parameters(x, 0.1, n=50_000), ALL),
    "certify": (lambda x, y, g: rj.certify(x, upper=20).bound, NO_GRADIENT),
    "certify, shift": (lambda x, y, g: rj.certify(x, upper=20, s=0.1, key=KEY).bound, NO_GRADIENT),
    "certify, groups": (lambda x, y, g: rj.certify(x, upper=20, groups=g).bound, NO_GRADIENT),
    "bootstrap": (lambda x, y, g: rj.bootstrap(rj.kl_dro, x, S, groups=g), NO_GRADIENT),
    "bootstrap, own curve": (lambda x, y, g: rj.bootstrap(own_curve, x, S, groups=g), NO_GRADIENT),
    "compare": (lambda x, y, g: rj.compare(x, y, paired=True, groups=g).beta, EAGER),
}


def inputs(n):
    """Two models' log losses on the same examples, in 64 groups."""
    rng = np.random.default_rng(n)
    margins = rng.normal(-2, 3, n) + rng.normal([[0], [0.3]], 1, (2, n))
    return *np.float32(np.logaddexp(0, margins)).clip(0, 20), np.int32(np.arange(n) * 64 // n)


def times(name, n):
    """Seconds of the first call and of one on a new length, ms of each way, and scratch MB."""
    (function, ways), arrays = FEATURES[name], jax.device_put(inputs(n))
    jax.clear_caches()
    first = [measure.seconds(function, *x) for x in (arrays, jax.device_put(inputs(n + 3)))]
    stacked = *(jnp.stack([x * (1 - i / 100) for i in range(ROWS)]) for x in arrays[:2]), arrays[2]
    forms = {
        "jit": (function, arrays),
        "vmap": (jax.vmap(function, (0, 0, None)), stacked),
        "grad": (jax.grad(lambda *x: function(*x).sum()), arrays),
    }
    calls = {way: partial(jax.jit(forms[way][0]), *forms[way][1]) for way in ways}
    found = measure.side_by_side(calls | {"eager": partial(function, *arrays)}, budget=0.06)
    ms = {way: 1e3 * x / (ROWS if way == "vmap" else 1) for way, x in found.items()}
    scratch = ""
    if ways:
        memory = calls["jit"].func.lower(*arrays).compile().memory_analysis()
        scratch = memory.temp_size_in_bytes / 1e6
    return *first, *(ms.get(way, "") for way in ("eager", *ALL)), scratch


def main(sizes: tuple[int, ...] = (1000, 100_000), features: tuple[str, ...] = tuple(FEATURES)):
    """Print a table for each number of losses."""
    measure.print_machine()
    measure.seconds(jax.jit(jnp.sin), S)  # starts the compiler
    heads = "first call, s", "new length, s", "eager, ms", "jit, ms", "vmap, ms a row", "grad, ms"
    for n in sizes:
        row = measure.table(f"{n:,} losses", "function", *heads, "scratch MB")
        for name in features:
            row(name, *times(name, n))


if __name__ == "__main__":
    tyro.cli(main)
