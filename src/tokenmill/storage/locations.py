"""Opening a path or a URL as a `Folder`."""

import os

from tokenmill.errors import TokenmillError
from tokenmill.storage.folder import Folder, Location, StorageOptions
from tokenmill.storage.local import LocalFolder


def open_folder(location: Location, storage_options: StorageOptions = None) -> Folder:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise TokenmillError(f"A cache is named by a path or a URL, not {location!r}.")
    path = os.fspath(location).removeprefix("file://")
    if "://" not in path:
        return LocalFolder(path, storage_options)
    from tokenmill.storage.bucket import Bucket

    return Bucket(path, storage_options)
