import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from ratejax import models
from ratejax.models import layers
from ratejax.models.inception import adaptive_average

# Parameters for 10 and 100 classes, and million multiply-adds, of the published PyTorch models.
PUBLISHED = {
    "resnet20": (272474, 278324, 40.81),
    "resnet32": (466906, 472756, 69.12),
    "resnet44": (661338, 667188, 97.44),
    "resnet56": (855770, 861620, 125.75),
    "vgg11_bn": (9756426, 9802596, 153.29),
    "vgg13_bn": (9941322, 9987492, 228.79),
    "vgg16_bn": (15253578, 15299748, 313.73),
    "vgg19_bn": (20565834, 20612004, 398.66),
    "mobilenetv2_x0_5": (700490, 815780, 27.97),
    "mobilenetv2_x0_75": (1368234, 1483524, 59.31),
    "mobilenetv2_x1_0": (2236682, 2351972, 87.98),
    "mobilenetv2_x1_4": (4333706, 4495076, 170.07),
    "shufflenetv2_x0_5": (352042, 444292, 10.90),
    "shufflenetv2_x1_0": (1263854, 1356104, 45.00),
    "shufflenetv2_x1_5": (2488874, 2581124, 94.26),
    "shufflenetv2_x2_0": (5365486, 5549896, 187.81),
    "repvgg_a0": (7840874, 7956164, 489.08),
    "repvgg_a1": (12824202, 12939492, 851.33),
    "repvgg_a2": (26815690, 26942500, 1850.10),
}


@pytest.fixture
def unfilled(monkeypatch):
    """Create models quickly, with weights that are only shapes."""
    monkeypatch.setattr(layers, "_draw", lambda _, key, shape: np.zeros(shape, np.float32))

    def create(name, num_classes=10, **options):
        return models.create(name, num_classes=num_classes, rngs=nnx.Rngs(0), **options)

    return create


def count(model):
    return sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param)))


def output(model, shape, dtype=jnp.float32):
    return jax.eval_shape(lambda: nnx.clone(model)(jnp.zeros(shape, dtype)))


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameters_and_multiply_adds(name, unfilled, monkeypatch):
    ten, hundred, millions = PUBLISHED[name]
    model, products, add_bias = unfilled(name), [], layers.Affine._add_bias

    def counting(layer, y):
        products.append(math.prod(y.shape[1:-1]) * layer.kernel.size)
        return add_bias(layer, y)

    monkeypatch.setattr(layers.Affine, "_add_bias", counting)
    model.eval()  # the same products, and batch statistics are most of the time to trace
    assert output(model, (1, 32, 32, 3)).shape == (1, 10)
    assert (count(model), count(unfilled(name, 100))) == (ten, hundred)
    assert sum(products) / 1e6 == pytest.approx(millions, abs=0.0051)


def test_parameters_of_the_other_models(unfilled):
    assert count(unfilled("inception")) == 1814106
    assert count(unfilled("mlp")) == 3073 * 512 + 2 * 513 * 512 + 513 * 10
    assert count(unfilled("small_cnn")) == 9 * (96 + 2048 + 8192 + 16384) + 2 * 352 + 1290
    for width, (a, b, c) in {1: (6, 16, 120), 0.2: (1, 3, 24), 4.1: (24, 65, 492)}.items():
        expected = 25 * (3 * a + a * b + b * c) + a + b + c + (c + 1) * 84 + 850
        assert count(unfilled("lenet", width=width)) == expected


@pytest.mark.parametrize("name", ["resnet20", "small_cnn"])
def test_any_image_size_and_bfloat16_give_float32_logits(name, unfilled):
    for shape in (1, 1, 1), (7, 45, 5):
        logits = output(unfilled(name, input_shape=shape), (2, *shape), jnp.bfloat16)
        assert (logits.shape, logits.dtype) == ((2, 10), jnp.float32)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vgg11_bn", {"input_shape": (8, 8, 1)}, "at least 32×32"),
        ("lenet", {"input_shape": (28, 28, 1)}, "at least 32×32"),
        ("inception", {"input_shape": (8, 8, 1)}, "at least 9×9"),
        ("lenet", {"width": 0.1}, "at least 1/6"),
        ("mlp", {"width": 2}, "Only lenet"),
        ("resnet18", {}, "Choose from: resnet20"),
    ],
)
def test_what_a_model_cannot_take(name, options, message, unfilled):
    with pytest.raises(ValueError, match=message):
        unfilled(name, **options)


def test_initial_weights_have_the_published_spread():
    rngs = nnx.Rngs(0)
    he = layers.Conv(16, 64, 3, rngs, init=layers.he_fan_out).kernel[...]
    default = layers.Conv(16, 64, 3, rngs).kernel[...]
    assert_allclose(
        [he.std(), default.max(), -default.min()], [(2 / 576) ** 0.5, 1 / 12, 1 / 12], 0.02
    )


def test_adaptive_average_from_six_to_seven():
    rows = jnp.broadcast_to(jnp.arange(6.0)[None, :, None, None], (1, 6, 6, 1))
    assert_allclose(adaptive_average(rows)[0, :, 3, 0], [0, 0.5, 1.5, 2.5, 3.5, 4.5, 5], 1e-6)


@pytest.mark.parametrize(
    ("name", "side", "rate"),
    [
        ("resnet20", 8, 0.01),
        pytest.param("vgg11_bn", 32, 0.1, marks=pytest.mark.optimized),
        ("mobilenetv2_x0_5", 8, 0.01),
        ("shufflenetv2_x0_5", 8, 0.01),
        ("repvgg_a0", 8, 0.01),
        ("inception", 9, 0.001),
        ("lenet", 32, 0.1),
    ],
)
def test_each_family_learns(name, side, rate, monkeypatch):
    rng, labels = np.random.default_rng(0), np.arange(16) % 2
    draw = layers._draw

    def numpy_draw(sampler, key, shape):
        # The same weights, without a compilation for each shape.
        size = math.prod(shape)
        flat = draw(sampler, key, (next(8**k for k in range(5, 9) if 8**k >= size),))
        return np.asarray(flat)[:size].reshape(shape)

    monkeypatch.setattr(layers, "_draw", numpy_draw)
    patterns = rng.normal(size=(2, side, side, 1))
    model = models.create(name, num_classes=2, rngs=nnx.Rngs(0), input_shape=(side, side, 1))
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    @jax.jit
    @jax.value_and_grad
    def loss(params, images):
        logits = nnx.merge(graph, params, rest, copy=True)(images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    for _ in range(60):  # each batch is new, so a low loss is not memory
        images = np.float32(patterns[labels] + 0.1 * rng.normal(size=(16, side, side, 1)))
        value, grads = jax.device_get(loss(params, images))
        if value < 0.2:
            break
        params = jax.tree.map(lambda p, g: np.asarray(p) - rate * g, params, grads)
    assert value < 0.2
