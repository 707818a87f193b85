"""Giving documents the end token that some formats lack and others depend on."""

import numpy as np

from tokenmill.cache.documents import Documents


def with_end_token(documents: Documents, eos_id: int) -> Documents:
    """Add the token to each document that does not end in it."""
    ends = np.cumsum(documents.lengths)
    lacking = ends[documents.tokens[ends - 1] != eos_id]
    return documents.insert(lacking, eos_id) if len(lacking) else documents
