"""Model and guide in; observations and latents out. The only code that reads NumPyro's traces."""
