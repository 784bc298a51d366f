"""Bayesian online changepoint detection, standard and robust."""

from numpyro_gvi.contrib.changepoints.detector import ChangepointDetector, detect_changepoints
from numpyro_gvi.contrib.changepoints.prior import SegmentPrior
from numpyro_gvi.contrib.changepoints.result import Changepoints, RunLengths

__all__ = ["ChangepointDetector", "Changepoints", "RunLengths", "SegmentPrior", "detect_changepoints"]
