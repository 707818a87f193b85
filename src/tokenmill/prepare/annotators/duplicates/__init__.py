"""Clusters of near-duplicate documents."""
