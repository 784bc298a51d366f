"""Generalized Variational Inference for NumPyro."""

from numpyro_gvi.errors import GVIError, GVIWarning
from numpyro_gvi.losses.base import Loss
from numpyro_gvi.losses.density_power import BetaLoss, GammaLoss
from numpyro_gvi.losses.log import LogLoss

__all__ = ["BetaLoss", "GVIError", "GVIWarning", "GammaLoss", "LogLoss", "Loss"]
