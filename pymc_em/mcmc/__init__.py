"""EM beside MCMC: start a sampler at the fit, and compare its draws with the fit."""
