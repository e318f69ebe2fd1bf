"""Small utilities for the whole package: argument checks, names, text, format versions and GPU copies."""
