"""Turning pieces into the arrays that a model takes."""
