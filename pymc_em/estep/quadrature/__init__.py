"""Adaptive quadrature over a few continuous latents for each unit."""
