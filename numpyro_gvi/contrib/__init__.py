"""Methods that stand beside `GVI`. The core never imports them."""

from numpyro_gvi.contrib.ksd_bayes import KSDPosterior, ksd_bayes

__all__ = ["KSDPosterior", "ksd_bayes"]
