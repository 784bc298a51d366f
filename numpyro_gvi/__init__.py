"""Generalized Variational Inference for NumPyro."""

from numpyro_gvi.errors import GVIError, GVIWarning
from numpyro_gvi.kernels import IMQ, RBF
from numpyro_gvi.losses.abc import ABCLoss
from numpyro_gvi.losses.base import Loss
from numpyro_gvi.losses.crps import CRPSLoss
from numpyro_gvi.losses.density_power import BetaLoss, GammaLoss
from numpyro_gvi.losses.gibbs import GibbsLoss
from numpyro_gvi.losses.hyvarinen import HyvarinenLoss
from numpyro_gvi.losses.ksd import KSDLoss, Taper
from numpyro_gvi.losses.log import LogLoss
from numpyro_gvi.losses.mmd import MMDLoss
from numpyro_gvi.losses.simulator import Simulator
from numpyro_gvi.losses.unnormalized import Unnormalized

__all__ = [
    "IMQ",
    "RBF",
    "ABCLoss",
    "BetaLoss",
    "CRPSLoss",
    "GVIError",
    "GVIWarning",
    "GammaLoss",
    "GibbsLoss",
    "HyvarinenLoss",
    "KSDLoss",
    "LogLoss",
    "Loss",
    "MMDLoss",
    "Simulator",
    "Taper",
    "Unnormalized",
]
