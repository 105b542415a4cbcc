"""The same models in PyTorch, translated layer by layer with their weights."""

import jax
import numpy as np
import torch
from flax import nnx
from torch import nn

from ratejax.models import layers


def _residual(m, x):
    return (m.second(m.first(x)) + (m.shortcut(x) if m.shortcut else x)).relu_()


def _shuffle(m, x):
    side, main = (m.side(x), x) if m.side else x.chunk(2, dim=1)
    # Interleaving in NHWC order keeps the result channels-last, with one copy.
    halves = [half.permute(0, 2, 3, 1) for half in (side, m.main(main))]
    return torch.stack(halves, dim=-1).flatten(3).permute(0, 3, 1, 2)


def _rep(m, x):
    total = m.wide(x) + m.narrow(x)
    return (total + m.identity(x) if m.identity else total).relu_()


_FORWARD = {
    "BasicBlock": _residual,
    "InvertedResidual": lambda m, x: x + m.body(x) if m.residual else m.body(x),
    "ShuffleBlock": _shuffle,
    "RepBlock": _rep,
}
_FUNCTIONS = {
    jax.nn.relu: lambda: nn.ReLU(inplace=True),
    jax.nn.relu6: lambda: nn.ReLU6(inplace=True),
    layers.max_pool: lambda: nn.MaxPool2d(2),
    layers.flatten: nn.Flatten,
    layers.global_average: lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
}


class Block(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.function = _FORWARD[type(module).__name__]
        for name, child in vars(module).items():
            if not name.startswith("_"):
                setattr(self, name, translate(child) if isinstance(child, nnx.Module) else child)

    def forward(self, x):
        return self.function(self, x)


def _with_weights(target, source, order):
    target.weight.data = torch.tensor(np.asarray(source.kernel[...]).transpose(order).copy())
    if source.bias is not None:
        target.bias.data = torch.tensor(np.asarray(source.bias[...]))
    return target


def translate(x):
    match x:
        case nnx.Sequential():
            return nn.Sequential(*map(translate, x.layers))
        case layers.ConvNorm():
            return nn.Sequential(*(translate(y) for y in (x.conv, x.norm, x.activation) if y))
        case layers.Conv():
            size, _, inputs, outputs = x.kernel.shape
            groups = outputs if inputs == 1 else 1
            options = {"groups": groups, "bias": x.bias is not None}
            conv = nn.Conv2d(inputs * groups, outputs, size, x.stride, x.padding, **options)
            return _with_weights(conv, x, (3, 2, 0, 1))
        case layers.Dense():
            return _with_weights(nn.Linear(*x.kernel.shape), x, (1, 0))
        case layers.Norm():
            return nn.BatchNorm2d(x.num_features)
        case nnx.Dropout():
            return nn.Dropout(x.rate)
        case nnx.Module():
            return Block(x)
    return _FUNCTIONS[x]()


def trainer(model, images, labels, batches, accelerated, bfloat16, compile_mode=None):
    """A function that trains on all `batches`. It has no augmentation to pay for."""
    device = "cuda" if accelerated else "cpu"
    torch.backends.cudnn.benchmark = True
    network = translate(model).to(device, memory_format=torch.channels_last)
    sgd = torch.optim.SGD(network.parameters(), 0.1, 0.9, 0, 5e-4, True, fused=accelerated)
    images, labels, batches = (torch.tensor(x, device=device) for x in (images, labels, batches))
    labels, batches = labels.long(), batches.long()

    def loss(indices):
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            logits = network(images[indices].permute(0, 3, 1, 2) / 64 - 2)
            return nn.functional.cross_entropy(logits, labels[indices])

    loss = torch.compile(loss, mode=compile_mode) if compile_mode else loss

    def train():
        for indices in batches:
            sgd.zero_grad()
            value = loss(indices)
            value.backward()
            sgd.step()
        return value.item()

    return train
