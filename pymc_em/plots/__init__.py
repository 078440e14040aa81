"""Figures of a fit, each returned as an ArviZ `PlotCollection`."""
