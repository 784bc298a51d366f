"""Methods that stand beside `GVI`. The core never imports them."""

from numpyro_gvi.contrib.continuous_bernoulli import ContinuousBernoulli
from numpyro_gvi.contrib.ksd_bayes import KSDPosterior, ksd_bayes

__all__ = ["ContinuousBernoulli", "KSDPosterior", "ksd_bayes"]
