"""Generalized Variational Inference for NumPyro."""

from numpyro_gvi import findings
from numpyro_gvi.adversary.finite.solution import finite_game
from numpyro_gvi.divergences.aggregate import Aggregate
from numpyro_gvi.divergences.divergence import Divergence
from numpyro_gvi.divergences.f_divergence import FDivergence, JensenShannon, ReverseKL, TotalVariation
from numpyro_gvi.divergences.fisher import Fisher
from numpyro_gvi.divergences.ipm import IPM
from numpyro_gvi.divergences.kl import KL, McAllester
from numpyro_gvi.divergences.mmd import MMD
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.divergences.per_site import PerSite
from numpyro_gvi.divergences.power import AlphaDivergence, ChiSquared, Hellinger, PowerDivergence
from numpyro_gvi.divergences.renyi import Renyi
from numpyro_gvi.divergences.tolerant_kl import TolerantKL
from numpyro_gvi.divergences.wasserstein import Wasserstein
from numpyro_gvi.errors import GVIError, GVIWarning
from numpyro_gvi.exact.sampled import ExactPosterior
from numpyro_gvi.foundation.kernels import IMQ, RBF
from numpyro_gvi.guides.auto_mixture import AutoMixture
from numpyro_gvi.gvi import GVI
from numpyro_gvi.losses.abc import ABCLoss
from numpyro_gvi.losses.crps import CRPSLoss
from numpyro_gvi.losses.density_power import BetaLoss, GammaLoss
from numpyro_gvi.losses.gibbs import GibbsLoss
from numpyro_gvi.losses.hyvarinen import HyvarinenLoss
from numpyro_gvi.losses.integrals import Censored, register_power_integral
from numpyro_gvi.losses.kernel_score import MMDLoss
from numpyro_gvi.losses.ksd import KSDLoss, Taper
from numpyro_gvi.losses.log import LogLoss
from numpyro_gvi.losses.loss import Loss
from numpyro_gvi.losses.simulator import Simulator
from numpyro_gvi.losses.unnormalized import Unnormalized
from numpyro_gvi.objective import GeneralizedELBO
from numpyro_gvi.posterior import Posterior
from numpyro_gvi.predictor import Predictor
from numpyro_gvi.problem.batches import Batches
from numpyro_gvi.reporting.adversary import Adversary
from numpyro_gvi.reporting.bound import Bound
from numpyro_gvi.reporting.influence import Influence
from numpyro_gvi.sweep import Sweep
from numpyro_gvi.tracing.observations import Observation

__version__ = "0.3.0"

__all__ = [
    "GVI",
    "IMQ",
    "IPM",
    "KL",
    "MMD",
    "RBF",
    "ABCLoss",
    "Adversary",
    "Aggregate",
    "AlphaDivergence",
    "AutoMixture",
    "Batches",
    "BetaLoss",
    "Bound",
    "CRPSLoss",
    "Censored",
    "ChiSquared",
    "Divergence",
    "ExactPosterior",
    "FDivergence",
    "Fisher",
    "GVIError",
    "GVIWarning",
    "GammaLoss",
    "GeneralizedELBO",
    "GibbsLoss",
    "Hellinger",
    "HyvarinenLoss",
    "Influence",
    "JensenShannon",
    "KSDLoss",
    "LogLoss",
    "Loss",
    "MMDLoss",
    "McAllester",
    "Observation",
    "Pair",
    "PerSite",
    "Posterior",
    "PowerDivergence",
    "Predictor",
    "Renyi",
    "ReverseKL",
    "Simulator",
    "Sweep",
    "Taper",
    "TolerantKL",
    "TotalVariation",
    "Unnormalized",
    "Wasserstein",
    "findings",
    "finite_game",
    "register_power_integral",
]
