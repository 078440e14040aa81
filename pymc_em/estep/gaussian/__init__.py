"""The exact E-step for continuous latents that are Gaussian given the labels and the data."""
