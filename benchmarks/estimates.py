"""The estimates against skfolio's exact `evar`, a plain jitted grid, and another checkout."""

import importlib
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import measure
import numpy as np
import tyro
from skfolio.measures import evar

import ratejax as rj

# Shapes of the losses, and numbers of points.
ROWS = [((1000, 256), 1), ((10**4,), 1), ((10**4,), 100), ((10**6,), 1), ((10**6,), 100)]
OTHER_ROWS = [((77,), 1), ((3000,), 7), ((30, 50_000), 20)]
FIRST_CALLS = "inverse_rate", "rate", "kl_dro", "cgf", "tilt"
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
    heads = "ratejax, ms", "skfolio, ms", "times faster", "grid, ms", "times faster"
    row = measure.table(
        "Jitted inverse rate", "losses", "points", *heads, "differs from skfolio by"
    )
    ours = jax.jit(rj.inverse_rate)
    for shape, count in rows:
        (skfolio, picks), arrays = peer(*inputs(shape, count)), jax.device_put(inputs(shape, count))
        times = measure.side_by_side({"ours": partial(ours, *arrays), "peer": skfolio}, budget=0.6)
        # The call after the grid's would pay for returning its gigabytes.
        times |= measure.side_by_side({"grid": partial(plain_grid, *arrays)})
        ms = {who: 1e3 * x for who, x in times.items()}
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
            ms["grid"],
            ratios[1],
            error,
        )


def interfaces(rows):
    """The other estimates and ways of calling, as multiples of the jitted inverse rate."""
    heads = "rate", "kl_dro", "cgf", "eager", "vmap over s", "gradient"
    row = measure.table("Time over the jitted inverse rate's", "losses", "points", *heads)
    for shape, count in rows:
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


def ratejax_at(checkout):
    """This ratejax, or that of another checkout, imported beside it."""
    if checkout is None:
        return rj
    own = {x: sys.modules.pop(x) for x in list(sys.modules) if x.split(".")[0] == "ratejax"}
    sys.path.insert(0, str(checkout))
    other = importlib.import_module("ratejax")
    sys.path.pop(0)
    sys.modules.update(own)
    if other.__file__ == rj.__file__:
        raise SystemExit(f"{checkout} holds no other ratejax. Pass the root of a checkout.")
    return other


def against_checkout(rows, checkout):
    heads = "this, ms", "other, ms", "times faster", "if normal", "if lognormal"
    row = measure.table(
        "Jitted inverse rate against the other checkout", "losses", "points", *heads
    )
    functions = [jax.jit(x.inverse_rate) for x in (rj, ratejax_at(checkout))]
    for shape, count in rows:
        losses, s = inputs(shape, count)
        normal = np.random.default_rng(1).standard_normal(shape, np.float32)
        ms = []
        for sample in losses, normal, np.exp(normal):
            arrays = jax.device_put((sample, s))
            calls = {f: partial(f, *arrays) for f in functions}
            ms.append([1e3 * x for x in measure.side_by_side(calls, 0.15, rounds=6).values()])
        row(name(shape), count, *ms[0], *(other / this for this, other in ms))


def first_calls(checkout, shape, count):
    library, (losses, s) = ratejax_at(checkout), jax.device_put(inputs(shape, count))
    measure.seconds(jax.jit(jnp.sin), s)  # starts the compiler
    functions = [getattr(library, x) for x in FIRST_CALLS[:-1]]
    return [measure.seconds(f, losses, s) for f in (*functions, lambda x, s: library.tilt(x, s=s))]


def many_lengths():
    """The compilations and seconds of eager calls on 50 lengths, and the ms of one more."""
    (losses, s), events = inputs(2000, 1), []
    samples = jax.device_put([losses[:n] for n in np.linspace(1000, 2000, 50, dtype=int)])
    jax.monitoring.register_event_duration_secs_listener(lambda x, *_, **__: events.append(x))
    seconds = sum(measure.seconds(rj.inverse_rate, x, s) for x in samples)
    again = measure.side_by_side({"": partial(rj.inverse_rate, samples[25], s)})[""]
    return sum(x.endswith("backend_compile_duration") for x in events), seconds, 1e3 * again


def largest(count):
    rng = np.random.default_rng(0)
    losses, s = (
        jnp.asarray(rng.standard_exponential(count, np.float32)),
        jnp.geomspace(1e-4, 10, 1000),
    )
    times = [measure.seconds(rj.inverse_rate, losses, s) for _ in range(2)]
    return 1e3 * times[1], measure.peak_gigabytes()


def main(quick: bool = False, against: Path | None = None):
    """Print the tables.

    Args:
        quick: Only one small row of each.
        against: The root of another checkout. Compare with it, and not with the peers.
    """
    measure.print_machine("skfolio")
    rows = ROWS[1:2] if quick else ROWS + OTHER_ROWS
    checkouts = {"this": None} | ({"other": against} if against else {})
    row = measure.table("Seconds of the first call", "checkout", "losses", "points", *FIRST_CALLS)
    for shape, count in ROWS[1:2] if quick else ROWS[1::3]:
        for who, path in checkouts.items():
            row(who, name(shape), count, *measure.in_new_process(first_calls, path, shape, count))
    heads = "compilations", "seconds", "a repeated call, ms"
    row = measure.table("Eager inverse rate on 50 lengths from 1,000 to 2,000", *heads)
    row(*measure.in_new_process(many_lengths))
    if against:
        measure.in_new_process(against_checkout, rows, against)
        return
    row = measure.table("Many losses", "losses", "points", "ms", "peak GB")
    row(
        name([count := 10**5 if quick else 10**7]), "1,000", *measure.in_new_process(largest, count)
    )
    measure.in_new_process(against_peers, rows)
    measure.in_new_process(interfaces, rows[:5])


if __name__ == "__main__":
    tyro.cli(main)
