"""Image classifiers in Flax NNX. Each maps images (n, height, width, channels) to logits."""

from functools import partial

from flax import nnx

from ratejax.models.inception import inception
from ratejax.models.mobilenet import mobilenet
from ratejax.models.repvgg import repvgg
from ratejax.models.resnet import resnet
from ratejax.models.shufflenet import shufflenet
from ratejax.models.small import lenet, mlp, small_cnn
from ratejax.models.vgg import vgg

__all__ = ["NAMES", "create"]

_BUILDERS = {
    "resnet20": partial(resnet, 3),
    "resnet32": partial(resnet, 5),
    "resnet44": partial(resnet, 7),
    "resnet56": partial(resnet, 9),
    "vgg11_bn": partial(vgg, (1, 1, 2, 2, 2)),
    "vgg13_bn": partial(vgg, (2, 2, 2, 2, 2)),
    "vgg16_bn": partial(vgg, (2, 2, 3, 3, 3)),
    "vgg19_bn": partial(vgg, (2, 2, 4, 4, 4)),
    "mobilenetv2_x0_5": partial(mobilenet, 0.5),
    "mobilenetv2_x0_75": partial(mobilenet, 0.75),
    "mobilenetv2_x1_0": partial(mobilenet, 1.0),
    "mobilenetv2_x1_4": partial(mobilenet, 1.4),
    "shufflenetv2_x0_5": partial(shufflenet, (48, 96, 192, 1024)),
    "shufflenetv2_x1_0": partial(shufflenet, (116, 232, 464, 1024)),
    "shufflenetv2_x1_5": partial(shufflenet, (176, 352, 704, 1024)),
    "shufflenetv2_x2_0": partial(shufflenet, (244, 488, 976, 2048)),
    "repvgg_a0": partial(repvgg, 0.75, 2.5),
    "repvgg_a1": partial(repvgg, 1.0, 2.5),
    "repvgg_a2": partial(repvgg, 1.5, 2.75),
    "inception": inception,
    "lenet": partial(lenet, 1.0),
    "mlp": mlp,
    "small_cnn": small_cnn,
}
NAMES = tuple(_BUILDERS)


def create(
    name: str,
    *,
    num_classes: int,
    rngs: nnx.Rngs,
    input_shape: tuple[int, ...] = (32, 32, 3),
    width: float | None = None,
) -> nnx.Sequential:
    """A new model, in training mode. Call its `eval()` before predicting.

    Args:
        name: One of `NAMES`.
        num_classes: The number of logits.
        rngs: The source of initial weights and dropout.
        input_shape: The images' height, width and channels. `mlp` takes any shape.
        width: For `lenet`, the factor on its channels.

    Examples:
        >>> from flax import nnx
        >>> model = create("small_cnn", num_classes=10, rngs=nnx.Rngs(0))
        >>> model(jnp.zeros((2, 32, 32, 3))).shape
        (2, 10)
    """
    if name not in _BUILDERS:
        raise ValueError(f"There is no model {name!r}. Choose from: {', '.join(NAMES)}.")
    if width is not None and name != "lenet":
        raise ValueError(f"Only lenet takes a `width`; leave it out for {name}.")
    if len(input_shape) != 3 and name != "mlp":
        raise ValueError(
            f"{name} needs images (height, width, channels), got {tuple(input_shape)}. For the "
            "rows of a table, set `model` to mlp."
        )
    build = _BUILDERS[name] if width is None else partial(lenet, width)
    return build(input_shape, num_classes, rngs)
