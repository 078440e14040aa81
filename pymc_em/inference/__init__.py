"""What a user does with a fit: its uncertainty, new rows, and the choice between models."""
