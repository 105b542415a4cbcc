"""The same models from stock Flax layers, in a plain training step."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from ratejax.models import layers


def _stock(layer, dtype):
    rngs = nnx.Rngs(0)
    if isinstance(layer, layers.Norm):
        return nnx.BatchNorm(layer.num_features, momentum=0.9, dtype=dtype, rngs=rngs)
    size, _, inputs, outputs = layer.kernel.shape
    groups = outputs if inputs == 1 else 1
    return nnx.Conv(
        inputs * groups,
        outputs,
        (size, size),
        layer.stride,
        padding=layer.padding,
        feature_group_count=groups,
        use_bias=layer.bias is not None,
        kernel_init=lambda *_: layer.kernel[...],
        dtype=dtype,
        rngs=rngs,
    )


def with_stock_layers(model, dtype):
    for _, module in list(nnx.iter_modules(model)):
        for name, child in list(vars(module).items()):
            if isinstance(child, (layers.Conv, layers.Norm)):
                setattr(module, name, _stock(child, dtype))
    pool = partial(nnx.max_pool, window_shape=(2, 2), strides=(2, 2))
    return nnx.Sequential(*(pool if x is layers.max_pool else x for x in model.layers))


def trainer(model, images, labels, batches, accelerated, bfloat16):
    """A function that trains on all `batches`. It has no augmentation to pay for."""
    model = with_stock_layers(model, jnp.bfloat16 if bfloat16 else jnp.float32)
    sgd = optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(0.1, 0.9, nesterov=True))
    optimizer = nnx.Optimizer(model, sgd, wrt=nnx.Param)
    images, labels = jax.device_put((images, labels))

    @nnx.jit
    def step(model, optimizer, images, labels, indices):
        def loss(model):
            logits = model(images[indices] / 64 - 2)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels[indices]).mean()

        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        return value

    return lambda: [step(model, optimizer, images, labels, indices) for indices in batches]
