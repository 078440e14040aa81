"""Raise Q. Every update is read off its gradient, so no distribution is known by name."""
