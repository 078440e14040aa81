"""Stochastic approximation EM: the search for a sampled E-step, whose likelihood is too noisy to climb."""
