"""Figures for papers. Each function draws on given matplotlib axes, and returns them."""

from ratejax.plots.curves import cgf, inverse_rate, kl_dro, rate
from ratejax.plots.diagrams import chernoff, implicit_weights, reliability

__all__ = ["cgf", "chernoff", "implicit_weights", "inverse_rate", "kl_dro", "rate", "reliability"]
