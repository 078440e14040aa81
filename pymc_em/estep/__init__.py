"""E-steps: one for each kind of latent, all with the contract in `contract.py`."""
