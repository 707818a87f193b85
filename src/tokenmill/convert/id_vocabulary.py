"""What is known of ready-made ids: from the caller, and from a tokenizer that is attached later."""

from typing import TYPE_CHECKING, Any

import msgspec

from tokenmill.cache.cache import CacheSource, open_caches
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.parts.part import Part
from tokenmill.cache.stored.format import ATTACHED_TOKENIZER, OWN_VOCABULARY, TOKENIZER
from tokenmill.cache.stored.manifest import (
    AttachedTokenizer,
    checksum,
    find_manifest,
    read_manifest,
    to_json,
)
from tokenmill.convert.inputs import BLOCK_TOKENS
from tokenmill.errors import TokenmillError, checks_keywords, whole_number
from tokenmill.option_names import option
from tokenmill.storage.folder import StorageOptions
from tokenmill.tokenization.vocabulary import MOST_IDS, Vocabulary

if TYPE_CHECKING:
    from tokenmill.tokenization.tokenizer import Tokenizer


@checks_keywords
def attach_tokenizer(
    cache: CacheSource,
    tokenizer: Any,
    *,
    eos_id: int | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Give a tokenizer to a cache that holds only ids, for all that needs their text.

    The cache's fingerprints, batches and attributes stay as they are. Open it again afterwards.

    Args:
        cache: A cache, or its path or URL. Each member of a union gets the tokenizer.
        tokenizer: The one that made the ids, as for `build`.
        eos_id: The cache's end token, if that is none of the tokenizer's special tokens.
        overwrite: Replace another tokenizer that was attached.
        storage_options: fsspec's options for a URL.
    """
    loaded = _load_tokenizer(tokenizer, None)
    for member in open_caches(cache, storage_options):
        _attach(member, loaded, eos_id, overwrite=overwrite)


def _attach(given: Part, loaded: "Tokenizer", eos_id: int | None, *, overwrite: bool) -> None:
    folder, manifest = given.folder, read_manifest(given.folder)
    if (find_manifest(folder) or manifest).vocabulary.kind:
        raise TokenmillError(f"The cache at {folder.location} was made with a tokenizer already.")
    whole, ids = Dataset.of(given), manifest.vocabulary
    _check_fits([whole, *whole.other_splits()], loaded.vocabulary, eos_id)
    if ids.eos_id is not None:
        loaded = _load_tokenizer(loaded, ids.eos_id)

    own = msgspec.structs.replace(
        loaded.vocabulary,
        size=max(ids.size, loaded.vocabulary.size),
        before=ids.before,
        after=ids.after,
    )
    files = loaded.files | {OWN_VOCABULARY: to_json(own)}
    checksums = {TOKENIZER + name: checksum(data) for name, data in files.items()}
    earlier = manifest.tokenizer_files()
    if earlier and earlier != checksums and not overwrite:
        raise TokenmillError(
            f"Another tokenizer is attached to {folder.location}. Pass "
            f"{option('overwrite', True)} to replace it."
        )
    record = AttachedTokenizer(manifest=manifest.checksum, kind=str(own.kind), files=checksums)
    try:
        if earlier != checksums:
            folder.delete([ATTACHED_TOKENIZER, *earlier])
        for name, data in files.items():
            folder.write(TOKENIZER + name, data)
        folder.write(ATTACHED_TOKENIZER, to_json(record))
        folder.delete([])  # which removes the folder of scratch files
    except OSError as error:
        raise TokenmillError(f"Cannot write to the cache at {folder.location}: {error}.") from error


def _check_fits(splits: list[Dataset], theirs: Vocabulary, eos_id: int | None) -> None:
    """Refuse a tokenizer that cannot have made a cache's ids."""
    ids, refusal = splits[0].vocabulary, f"The tokenizer does not fit {splits[0].location}"
    # Megatron pads a vocabulary's size, so only the ids themselves can tell.
    if ids.size > theirs.size and (largest := max(map(_largest_id, splits))) >= theirs.size:
        raise TokenmillError(
            f"{refusal}: its ids are 0 to {theirs.size - 1:,}, and the cache holds the id "
            f"{largest:,}. Check {option('tokenizer')}."
        )
    if ids.dtype.itemsize < theirs.dtype.itemsize:
        raise TokenmillError(
            f"{refusal}: it has {theirs.size:,} ids, and the cache's {ids.size:,} are stored in "
            f"16 bits. Check {option('tokenizer')}. If it is right, import the files again with it."
        )
    if eos_id is not None and eos_id != ids.eos_id:
        raise TokenmillError(
            f"{eos_id!r} is not the cache's end token, and that cannot change. Leave out "
            f"{option('eos_id')}."
        )
    if eos_id is None and ids.eos_id is not None and ids.eos_id not in theirs.special_ids:
        raise TokenmillError(
            f"{refusal}: the cache's end token, {ids.eos_id}, is none of its special tokens. Check "
            f"{option('tokenizer')}. If it is right, pass {option('eos_id', ids.eos_id)}."
        )


def _largest_id(split: Dataset) -> int:
    store, total = split.store, split.num_tokens
    starts = range(0, total, BLOCK_TOKENS)
    return max(int(store.read(at, min(at + BLOCK_TOKENS, total)).max()) for at in starts)


def known_ids(
    tokenizer: Any, eos_id: int | None, vocab_size: int | None
) -> tuple["Tokenizer | None", Vocabulary]:
    """What the caller has said of the ids, with the template that the documents may have."""
    if eos_id is not None:
        eos_id = whole_number("eos_id", eos_id, least=0)
    if tokenizer is not None:
        if vocab_size is not None:
            raise TokenmillError(
                f"The tokenizer sets the vocabulary. Leave out {option('vocab_size')}."
            )
        loaded = _load_tokenizer(tokenizer, eos_id)
        ids = loaded.vocabulary
        bos = () if ids.bos_id in (None, ids.eos_id) else (ids.bos_id,)
        return loaded, msgspec.structs.replace(ids, before=ids.before or bos)
    size = (eos_id or 0) + 1
    if vocab_size is not None:
        if whole_number("vocab_size", vocab_size, least=1) < size:
            raise TokenmillError(
                f"{option('eos_id', eos_id)} must be below {option('vocab_size', vocab_size)}."
            )
        size = int(vocab_size)
    if size > MOST_IDS:
        raise TokenmillError(
            f"{option('eos_id')} and {option('vocab_size')} must keep ids below {MOST_IDS:,}."
        )
    end = () if eos_id is None else (eos_id,)
    return None, Vocabulary(size=size, eos_id=eos_id, after=end, special_ids=end)


def _load_tokenizer(spec: Any, eos_id: int | None) -> "Tokenizer":
    from tokenmill.tokenization.loading import load_tokenizer

    bare = load_tokenizer(spec, add_eos=False)  # unlike a build, an import can do without one
    if eos_id in (None, bare.vocabulary.eos_id):
        return bare if bare.vocabulary.eos_id is None else load_tokenizer(bare, add_eos=True)
    tokens = bare.backend.describe().tokens
    if eos_id not in tokens:
        raise TokenmillError(
            f"The tokenizer has no id {eos_id}. Check {option('eos_id')} and {option('tokenizer')}."
        )
    return load_tokenizer(bare, eos=tokens[eos_id])
