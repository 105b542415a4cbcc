"""The estimates against skfolio's exact `evar`, and against a plain jitted grid."""

from functools import partial

import jax
import jax.numpy as jnp
import measure
import numpy as np
import tyro
from skfolio.measures import evar

import ratejax as rj

# Shapes of the losses, numbers of points, and the least speed-up over skfolio that is aimed for.
ROWS = [
    ((1000, 256), 1, 10),
    ((10**4,), 1, 3),
    ((10**4,), 100, 80),
    ((10**6,), 1, 25),
    ((10**6,), 100, 1500),
]
OTHER_ROWS = [((77,), 1, "-"), ((3000,), 7, "-"), ((30, 50_000), 20, "-")]
PEER_CALLS = 10  # skfolio takes one sample and one s a call, so a few calls stand for all


def inputs(shape, count):
    """Log losses like a trained classifier's, and values of s."""
    losses = np.float32(np.logaddexp(0, np.random.default_rng(0).normal(-2, 3, shape)))
    return losses, np.geomspace(0.01, 3, count, dtype=np.float32) if count > 1 else np.float32(
        [0.1]
    )


@jax.jit
def plain_grid(losses, s):
    lams = jnp.geomspace(1e-3, 1e3, 512)
    exponents = lams[:, None] * (losses.mean(-1, keepdims=True) - losses)[..., None, :]
    cgf = jax.nn.logsumexp(exponents, axis=-1) - jnp.log(losses.shape[-1])
    return jnp.min((cgf[..., None, :] + s[:, None]) / lams, axis=-1)


def peer(losses, s):
    """A few of skfolio's calls, and the indices of the results that they give."""
    rows = np.float64(losses).reshape(-1, losses.shape[-1])
    picks = np.unique(np.linspace(0, len(rows) * len(s) - 1, PEER_CALLS).astype(int))
    pairs = [(rows[i // len(s)], float(s[i % len(s)])) for i in picks]
    return (lambda: [x.mean() + evar(x, -np.expm1(-s)) for x, s in pairs]), picks


def name(shape):
    return " × ".join(f"{n:,}" for n in shape)


def against_peers(rows):
    heads = "ratejax, ms", "skfolio, ms", "times faster", "target", "grid, ms", "times faster"
    row = measure.table(
        "Jitted inverse rate", "losses", "points", *heads, "differs from skfolio by"
    )
    ours = jax.jit(rj.inverse_rate)
    for shape, count, target in rows:
        (skfolio, picks), arrays = peer(*inputs(shape, count)), jax.device_put(inputs(shape, count))
        calls = {
            "ours": partial(ours, *arrays),
            "peer": skfolio,
            "grid": partial(plain_grid, *arrays),
        }
        ms = {who: 1e3 * x for who, x in measure.side_by_side(calls, budget=0.6).items()}
        result = np.ravel(ours(*arrays))
        ms["peer"] *= len(result) / len(picks)
        error = f"{np.abs(result[picks] / skfolio() - 1).max():.0e}"
        ratios = ms["peer"] / ms["ours"], ms["grid"] / ms["ours"]
        row(
            name(shape),
            count,
            ms["ours"],
            ms["peer"],
            ratios[0],
            target,
            ms["grid"],
            ratios[1],
            error,
        )


def interfaces(rows):
    """The other estimates and ways of calling, as multiples of the jitted inverse rate."""
    heads = "rate", "kl_dro", "cgf", "eager", "vmap over s", "gradient"
    row = measure.table("Time over the jitted inverse rate's", "losses", "points", *heads)
    for shape, count, _ in rows:
        losses, s = jax.device_put(inputs(shape, count))
        a = rj.inverse_rate(losses, s).reshape(-1, count)[0]
        calls = {
            "base": partial(jax.jit(rj.inverse_rate), losses, s),
            "rate": partial(jax.jit(rj.rate), losses, a),
            "kl_dro": partial(jax.jit(rj.kl_dro), losses, s),
            "cgf": partial(jax.jit(rj.cgf), losses, s),
            "eager": partial(rj.inverse_rate, losses, s),
            "vmap over s": partial(jax.jit(jax.vmap(rj.inverse_rate, (None, 0))), losses, s),
        }
        if count == 1:
            gradient = jax.jit(jax.grad(lambda *x: rj.inverse_rate(*x).sum()))
            calls["gradient"] = partial(gradient, losses, s)
        times = measure.side_by_side(calls, rounds=10)
        row(name(shape), count, *(times[x] / times["base"] if x in times else "" for x in heads))


def first_calls(shape, count):
    losses, s = jax.device_put(inputs(shape, count))
    measure.seconds(jax.jit(jnp.sin), s)  # starts the compiler
    return [measure.seconds(f, losses, s) for f in (rj.inverse_rate, rj.rate, rj.kl_dro, rj.cgf)]


def largest(count):
    rng = np.random.default_rng(0)
    losses, s = (
        jnp.asarray(rng.standard_exponential(count, np.float32)),
        jnp.geomspace(1e-4, 10, 1000),
    )
    times = [measure.seconds(rj.inverse_rate, losses, s) for _ in range(2)]
    return 1e3 * times[1], measure.peak_gigabytes()


def main(quick: bool = False):
    """Print the tables. With --quick, only one small row of each."""
    measure.print_machine("skfolio")
    rows = ROWS[1:2] if quick else ROWS + OTHER_ROWS
    heads = "inverse_rate", "rate", "kl_dro", "cgf"
    row = measure.table("Seconds of the first call", "losses", "points", *heads)
    for shape, count, _ in rows[:5:2]:
        row(name(shape), count, *measure.in_new_process(first_calls, shape, count))
    row = measure.table("Many losses", "losses", "points", "ms", "peak GB")
    row(
        name([count := 10**5 if quick else 10**7]), "1,000", *measure.in_new_process(largest, count)
    )
    measure.in_new_process(against_peers, rows)
    measure.in_new_process(interfaces, rows[:5])


if __name__ == "__main__":
    tyro.cli(main)
