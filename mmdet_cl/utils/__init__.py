"""Errors, file I/O and other helpers that every package may import."""
