"""The per-example losses against Optax and the plain formula, and what a fixed λ compiles to."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import measure
import numpy as np
import optax
import tyro
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import ratejax as rj

LOGITS = [(128, 10), (1024, 1000), (1024, 50_257), (333, 4001)]
VIEWS = [(2, 128, 10), (2, 128, 100), (2, 1024, 1000), (4, 300, 257)]


def inputs(shape, dtype=jnp.float32):
    rng = np.random.default_rng(0)
    logits = jnp.asarray(3 * rng.standard_normal(shape, np.float32), dtype)
    return logits, jnp.asarray(rng.integers(shape[-1], size=shape[-2]))


def compared(losses, arguments, gradient=True):
    """Milliseconds of each loss and their ratio, then megabytes of scratch memory of each."""

    def compiled(loss):
        def mean(*arguments):
            return loss(*arguments).mean()

        return jax.jit(jax.value_and_grad(mean) if gradient else loss).lower(*arguments).compile()

    programs = [compiled(loss) for loss in losses]
    calls = {k: partial(program, *arguments) for k, program in enumerate(programs)}
    ours, theirs = (1e3 * x for x in measure.side_by_side(calls, rounds=7).values())
    scratch = (program.memory_analysis().temp_size_in_bytes / 1e6 for program in programs)
    return ours, theirs, ours / theirs, *scratch


def name(shape):
    return " × ".join(f"{n:,}" for n in shape)


def heads(peer):
    return "ratejax, ms", f"{peer}, ms", "time ratio", "ratejax, scratch MB", f"{peer}, scratch MB"


def log_loss(shapes):
    losses = rj.log_loss, optax.softmax_cross_entropy_with_integer_labels
    for gradient, title in (True, "value and gradient"), (False, "value alone"):
        row = measure.table(f"`log_loss`, {title}", "logits", "dtype", *heads("Optax"))
        for shape in shapes if gradient else shapes[1:3]:
            for dtype in jnp.float32, jnp.bfloat16:
                row(name(shape), dtype.__name__, *compared(losses, inputs(shape, dtype), gradient))


def plain_cross_view(logits, labels, lam):
    logs = jax.nn.log_softmax(logits)
    predicted = jax.lax.stop_gradient(jnp.exp(logs).mean(0))
    cumulants = jax.nn.logsumexp(lam * (logs - logs.mean(0)), 0) - jnp.log(len(logs))
    own = jnp.take_along_axis(logs, labels[None, :, None], -1)[..., 0]
    return -own.mean(0) + 2 * jnp.sum(predicted * cumulants, -1) / lam


def plain_consistency(logits, labels, _):
    """The same at λ = 1 only, where the cumulant is a KL divergence."""
    logs = jax.nn.log_softmax(logits)
    middle = jax.nn.logsumexp(logs, 0, b=1 / len(logs))
    penalty = jnp.sum(jax.lax.stop_gradient(jnp.exp(middle)) * (middle - logs.mean(0)), -1)
    each = jnp.broadcast_to(labels, logits.shape[:-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, each).mean(0) + 2 * penalty


def cross_view(shapes):
    title = "`cross_view_loss`, value and gradient"
    row = measure.table(title, "logits", "plain formula for", *heads("plain"))
    for scope, peer in ("any λ", plain_cross_view), ("λ = 1", plain_consistency):
        losses = (lambda z, y, lam: rj.cross_view_loss(z, y, lam=lam)), peer
        for shape in shapes:
            row(name(shape), scope, *compared(losses, (*inputs(shape), jnp.float32(1))))


def fixed_lam():
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    batch = jax.device_put(inputs((128, 10)), NamedSharding(mesh, PartitionSpec("data")))
    transform = rj.inverse_rate_transform(lam=0.5, overlap=0.5)
    objectives = {
        "mean": jnp.mean,
        "`regularized_loss`": partial(rj.regularized_loss, lam=0.5, overlap=0.5),
        "its transform": lambda losses: transform.update(losses, transform.init())[0],
    }
    row = measure.table("A step at a fixed λ on four devices", "objective", "loops", "collectives")
    for title, objective in objectives.items():

        def loss(weights, x, y, objective=objective):
            return objective(rj.log_loss(x @ weights, y))

        text = jax.jit(jax.value_and_grad(loss)).lower(np.eye(10), *batch).compile().as_text()
        kinds = "while", r"all-\w+|all-to-all|collective-permute|reduce-scatter"
        row(title, *(len(re.findall(rf" (?:{kind})\(", text)) for kind in kinds))


def main(quick: bool = False):
    """Print the tables. With --quick, only one small row of each."""
    measure.print_machine("optax")
    measure.in_new_process(fixed_lam)
    log_loss(LOGITS[:1] if quick else LOGITS)
    cross_view(VIEWS[:1] if quick else VIEWS)


if __name__ == "__main__":
    tyro.cli(main)
