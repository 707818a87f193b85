"""What the golden tests share. Like them, it uses nothing private of tokenmill's."""

import hashlib
import json
from pathlib import Path

import numpy as np

GOLDEN = Path(__file__).parents[1] / "fixtures" / "golden"


def listed(batch):
    return {key: np.asarray(value).tolist() for key, value in batch.items()}


def digest(batches):
    text = json.dumps(list(map(listed, batches)), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
