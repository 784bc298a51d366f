"""Methods that stand beside `GVI`. The core never imports them."""

from numpyro_gvi.contrib.changepoints import (
    ChangepointDetector,
    Changepoints,
    RunLengths,
    SegmentPrior,
    detect_changepoints,
)
from numpyro_gvi.contrib.continuous_bernoulli import ContinuousBernoulli
from numpyro_gvi.contrib.ksd_bayes import KSDPosterior, ksd_bayes

__all__ = [
    "ChangepointDetector",
    "Changepoints",
    "ContinuousBernoulli",
    "KSDPosterior",
    "RunLengths",
    "SegmentPrior",
    "detect_changepoints",
    "ksd_bayes",
]
