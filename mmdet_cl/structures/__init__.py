"""Scenarios, results and box batches. Only the last needs torch."""
