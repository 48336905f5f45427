"""Comparisons of runs, and their tables, plots and pages."""
