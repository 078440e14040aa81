"""Monte Carlo for latents that can be neither summed nor integrated.

Many Markov chains run side by side as one array, (chain, site), and each unit accepts or rejects
on its own. The chains are independent, so their spread gives every Monte Carlo error.
"""
