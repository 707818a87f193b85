"""`import_tokens`: from another tool's token files to a cache."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Unpack

import msgspec

from tokenmill.cache.cache import Cache
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.parts.part import Part
from tokenmill.cache.stored.commits import key_of
from tokenmill.cache.stored.manifest import with_attached
from tokenmill.cache.stored.spec import CacheSpec
from tokenmill.cache.writing.cache_writer import CacheWriter
from tokenmill.cache.writing.new_lineage import name_of_tokenizer
from tokenmill.convert.formats import datatrove, llmc, megatron, mistral, parquet, raw
from tokenmill.convert.id_vocabulary import known_ids
from tokenmill.convert.import_in_place import InPlaceImporter, ScanWriter, TokenLayout
from tokenmill.convert.import_shards import ImportUnit, ShardImporter
from tokenmill.convert.inputs import ImportOptions, TokenInput, refusal
from tokenmill.convert.listing import TokenFiles
from tokenmill.convert.scanning import InputScanner, ScannedShard
from tokenmill.errors import TokenmillError, one_of, whole_number
from tokenmill.option_names import option
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobKeywords, JobOptions, job_function
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.listing import Listing, report_passed_over
from tokenmill.prepare.sources.padding import (
    LEAST_PADDING,
    NO_PADDING,
    padding_advice,
    unmarked_padding,
)
from tokenmill.storage.folder import Folder, Location, StorageOptions
from tokenmill.storage.locations import open_folder
from tokenmill.tokenization.vocabulary import Vocabulary

_READERS: dict[str, Callable[[TokenFiles, ImportOptions], list[TokenInput]]] = {
    "megatron": megatron.inputs,
    "mistral": mistral.inputs,
    "raw": raw.inputs,
    "llmc": llmc.inputs,
    "datatrove": datatrove.inputs,
    "parquet": parquet.inputs,
}
_WITHOUT_INDEX = ("raw", "llmc")
_PLAIN_ARRAYS = ("megatron", "raw", "llmc", "datatrove")


@job_function
def import_tokens(
    source: Any,
    out: Location,
    *,
    format: Literal["megatron", "mistral", "raw", "llmc", "datatrove", "parquet"],
    in_place: bool = False,
    tokenizer: Any = None,
    eos_id: int | None = None,
    vocab_size: int | None = None,
    add_eos: bool = False,
    pad_id: int | None = None,
    dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None,
    documents: Literal["eos", "bos", "file"] | None = None,
    line_ends: bool = False,
    ids_field: str = "input_ids",
    drop_loss_mask: bool = False,
    split: str | None = None,
    max_document_tokens: int = 2**27,
    shard_tokens: int = 2**26,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    **job: Unpack[JobKeywords],
) -> Cache | Any:  # `Any` stands for None, as in `build`
    """Make a cache of another tool's token files, and return its `train` split, or else its first.

    A finished cache of the same input and settings is reused, and an unfinished one is continued.

    A copying import reads its input twice, and writes nothing until the first pass has checked
    every file. An import in place usually reads it once. Its files must all be on disks, or all in
    one bucket.

    The sequences of a Megatron document are joined, and multimodal indexes are refused. A `.npy`
    file may have NumPy's header or none. llm.c's shards with consecutive numbers are read as one
    stream, since it cuts them in the middle of documents. Mistral's files are looked for beside
    their ledger, so a copied cache works.

    Args:
        source: A file, folder, glob or URL, or a list of them. Megatron's prefix works too.
        out: The cache's folder or URL.
        format: The tool that wrote the files. `"raw"` is nanoGPT's and OLMo's.
        in_place: Copy no tokens: the cache reads them from these files, which it never changes.
        tokenizer: The one that made the ids, as for `build`. Decoding and masking need it.
        eos_id: The end token, if there is no tokenizer or it names another.
        vocab_size: With no tokenizer. By default, the largest id plus one.
        add_eos: Add the end token to each document that does not end in it.
        pad_id: Padding to drop from the edges of documents, or -1 for none.
        dtype: The type of a raw file's ids. By default, the narrowest for the vocabulary.
        documents: In raw and llm.c files, whether the end token ends each document (`eos`) or
            starts it (`bos`), or each file is one. By default it ends them.
        line_ends: Keep the ends of Megatron's sequences as line ends, for `sentence_pairs`.
        ids_field: The Parquet column that holds the ids.
        drop_loss_mask: Score every token, whatever Parquet's columns or datatrove's files say.
        split: The one split to read, or `"all"` to train on every file. By default, names such
            as `train.bin` and `val.bin` choose each file's split.
        max_document_tokens: A longer document is refused.
        shard_tokens: Tokens in each shard. It changes no batch.
        overwrite: Replace a cache that differs or is damaged, keeping the shards that still hold.
        storage_options: fsspec's options for the sources and the cache.
        **job: `workers`, `executor`, `ray_address`, `share`, `shares` and `progress`.
    """
    job_options = JobOptions(overwrite=overwrite, **job)
    one_of("format", format, _READERS)
    if documents is not None:
        one_of("documents", documents, ("eos", "bos", "file"))
    if pad_id is not None:
        pad_id = whole_number("pad_id", pad_id, least=NO_PADDING)
    _check_applies(format, option("dtype"), dtype is not None, ("raw",))
    _check_applies(format, option("documents"), documents not in (None, "eos"), _WITHOUT_INDEX)
    _check_applies(format, option("line_ends", True), line_ends, ("megatron",))
    _check_applies(format, option("ids_field"), ids_field != "input_ids", ("mistral", "parquet"))
    _check_applies(format, option("in_place", True), in_place, _PLAIN_ARRAYS)
    if in_place:
        _check_unchanged_tokens(add_eos, pad_id)
    folder = open_folder(out, storage_options)
    implied = ".idx" if format == "megatron" else ""  # so that its prefix names a pair of files
    files = TokenFiles(source, split, storage_options, implied=implied)

    loaded, known = known_ids(tokenizer, eos_id, vocab_size)
    if known.eos_id is None and add_eos:
        raise TokenmillError(
            f"{option('add_eos', True)} needs an end token. Pass {option('eos_id')}, or a "
            f"{option('tokenizer')} that names one."
        )
    options = ImportOptions(
        eos_id=known.eos_id,
        least_vocab_size=known.size,
        dtype=None if dtype is None else one_of("dtype", dtype, raw.TYPES),
        documents=documents,
        line_ends=bool(line_ends),
        ids_field=ids_field,
        drop_loss_mask=bool(drop_loss_mask),
        max_document_tokens=whole_number("max_document_tokens", max_document_tokens, least=1),
    )
    inputs = _READERS[format](files, options)
    report_passed_over(Listing([], files.passed_over()))

    roles = {each.end_token for each in inputs}
    if known.eos_id is not None and roles <= {"starts", "wraps"} and not known.before:
        known = msgspec.structs.replace(known, before=(known.eos_id,))
    sized = loaded is not None or vocab_size is not None
    scanner = InputScanner(
        format=format,
        options=options,
        shard_tokens=whole_number("shard_tokens", shard_tokens, least=1),
        before=known.before,
        after=known.after,
        pad_id=pad_id,
        vocab_size=known.size if sized else None,
    )
    settings = {
        "imported_from": format,
        "in_place": bool(in_place) or None,
        "add_eos": bool(add_eos) or None,
        "dtype": dtype,
        "documents": None if documents == "eos" else documents,
        "ids_field": None if ids_field == "input_ids" else ids_field,
        "pad_id": None if pad_id == NO_PADDING else pad_id,
        "split": split,
        "shard_tokens": scanner.shard_tokens,
    }
    tokenizer_files = loaded.files if loaded else {}
    layout = TokenLayout.of(inputs, folder) if in_place else None
    most = job_options.workers_to_copy(sum(each.size for each in inputs))
    with Job(job_options, most_workers=most) as running:
        units = _scan(running, scanner, inputs, known, folder if in_place else None)
        shards = [shard for _, shard in units]
        vocabulary = _vocabulary(known, shards, add_eos=add_eos)
        spec = CacheSpec.of(settings, vocabulary, tokenizer_files, line_ends=line_ends)
        read = key_of([(each.file, each.digest) for each in shards])
        writer = CacheWriter(folder, spec, read, name_of_tokenizer(tokenizer))
        importer = (
            InPlaceImporter(writer=writer, scanner=scanner, layout=layout)
            if layout
            else ShardImporter(writer=writer, scanner=scanner, add_eos=add_eos)
        )
        manifest = with_attached(folder, importer.make(running, units, tokenizer_files))
        first = "train" if "train" in manifest.splits else min(manifest.splits)
        return Cache(Dataset.of(Part(folder, manifest, first)))
    return None


def _scan(
    job: Job,
    scanner: InputScanner,
    inputs: list[TokenInput],
    known: Vocabulary,
    in_place_at: Folder | None,
) -> list[ImportUnit]:
    """Check all the inputs, and return their shards in order."""
    scan: Callable[[TokenInput], list[ScannedShard]] = scanner.scan
    try:
        # Each task of a job array scans everything, and so would write every shard.
        if in_place_at and not job.options.in_array:
            sized = scanner.vocab_size is not None
            if writer := ScanWriter.start(in_place_at, inputs, known, sized=sized):
                scan = partial(scanner.scan, use=writer)
        scanned = dict(job.map("Checking", scan, inputs, lambda each: each.size))
    except OSError as error:  # one from reading is ours already
        raise TokenmillError(
            f"Cannot write the cache: {error}. Put that right and run the same command again."
        ) from error
    units = [(each, shard) for number, each in enumerate(inputs) for shard in scanned[number]]
    _check_documents(units, known.eos_id, inputs[0].files[0])
    if scanner.pad_id != NO_PADDING:
        for number, each in enumerate(inputs):
            _check_padding(scanned[number], known.eos_id, each.files[0])
        _check_padding([shard for _, shard in units], known.eos_id, inputs[0].files[0])
    return units


def _check_documents(units: list[ImportUnit], eos_id: int | None, first: SourceFile) -> None:
    if not any(shard.documents for _, shard in units):
        raise refusal(first, "it holds no tokens. Check the source")
    divided = [(source, shard) for source, shard in units if source.end_token]
    if divided and not any(shard.has_eos for _, shard in units):
        raise refusal(
            first,
            f"the end token {eos_id} never occurs in it. Check {option('eos_id')} and, for raw "
            f"files, {option('dtype')}. If each file is one document, pass "
            f"{option('documents', 'file')}",
        )


def _check_padding(shards: list[ScannedShard], eos_id: int | None, file: SourceFile) -> None:
    runs = (each for shard in shards for each in shard.edge_runs)
    if problem := unmarked_padding(runs, sum(shard.tokens for shard in shards)):
        raise refusal(file, problem)
    lone = sum(shard.lone_eos for shard in shards)
    if eos_id is not None and lone >= max(LEAST_PADDING, sum(s.documents for s in shards) / 4):
        problem = f"{lone:,} documents are nothing but the end token, and would be trained on"
        raise refusal(file, f"{problem}. {padding_advice(eos_id)}")


def _check_applies(format: str, flag: str, given: bool, formats: tuple[str, ...]) -> None:
    if given and format not in formats:
        names = " or ".join(option("format", name) for name in formats)
        raise TokenmillError(f"{flag} is only for {names}. Leave it out.")


def _check_unchanged_tokens(add_eos: bool, pad_id: int | None) -> None:
    if add_eos or pad_id not in (None, NO_PADDING):
        given = option("add_eos", True) if add_eos else option("pad_id", pad_id)
        raise TokenmillError(
            f"{given} changes tokens, and {option('in_place', True)} serves them as their files "
            "hold them. Leave out one of the two."
        )


def _vocabulary(known: Vocabulary, shards: list[ScannedShard], *, add_eos: bool) -> Vocabulary:
    """Packers rely on the template, so it is recorded only where every document has it."""
    after = known.after
    if not all(shard.closed for shard in shards):
        after = (known.eos_id,) if add_eos and known.eos_id is not None else ()
    return msgspec.structs.replace(
        known,
        size=max(known.size, *(shard.largest + 1 for shard in shards)),
        before=known.before if all(shard.opened for shard in shards) else (),
        after=after,
    )
