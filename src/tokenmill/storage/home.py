"""The user's folder for indexes and memos, which is outside every cache and safe to delete."""

import os
from pathlib import Path


def home() -> Path:
    if path := os.environ.get("TOKENMILL_HOME"):
        return Path(path)
    import platformdirs

    return platformdirs.user_cache_path("tokenmill")
