"""Train classifiers with any objective, resumably, on any number of devices."""

from ratejax.training.allocator import keep_freed_memory
from ratejax.training.assembly import train
from ratejax.training.classifier import Classifier, load_model
from ratejax.training.config import RunConfig
from ratejax.training.trainer import DivergedError

__all__ = ["Classifier", "DivergedError", "RunConfig", "keep_freed_memory", "load_model", "train"]
