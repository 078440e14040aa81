"""What quadrature and sampling share: the complete-data density at weighted values of the effects.

An *effect* is a latent whose values are not listed. Arrays have the axes (start, node) first.
"""
