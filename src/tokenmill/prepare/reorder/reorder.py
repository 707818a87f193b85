"""`reorder`: a cache with its documents, or rows, sorted by a key, and perhaps joined by group."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import msgspec

from tokenmill.cache.cache import Cache, CacheSource, open_dataset
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.joined import refuse_joined
from tokenmill.cache.stored.attribute_index import JOINED_FILES, JOINED_RECORDS, JOINED_STARTS
from tokenmill.cache.stored.commits import CommitRecord
from tokenmill.errors import TokenmillError, warn, whole_number
from tokenmill.option_names import option, option_name
from tokenmill.prepare.jobs.options import JobKeywords, JobOptions, job_function
from tokenmill.prepare.jobs.rewriting import RewriteJob, ShardContent, copies, rewrite
from tokenmill.prepare.jobs.spill import remaking_lost_spill
from tokenmill.prepare.reorder.joining import MAX_GROUP_TOKENS, Joiner, separator_id
from tokenmill.prepare.reorder.keys import Evaluator, SortKeys, Term, quoted
from tokenmill.prepare.reorder.scores import KEYS, counted_id, make_scorer
from tokenmill.prepare.reorder.sorting import DocumentSort
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.storage.locations import open_folder


@job_function
def reorder(
    cache: CacheSource,
    out: Location,
    *,
    by: str | Sequence[str] | None = None,
    descending: bool = False,
    join: str | Sequence[str] | None = None,
    separator: str | int | None = None,
    max_group_tokens: int | None = None,
    seed: int | None = None,
    token: Any = None,  # text; a number is refused later, with advice
    token_id: int | None = None,
    seq_len: int | None = None,
    split: str | None = None,
    attributes_dir: Location | None = None,
    where: str | None = None,
    allow_missing_attributes: bool = False,
    spill_dir: Location | None = None,
    overwrite: bool = False,
    shard_tokens: int | None = None,
    storage_options: StorageOptions = None,
    **job: Unpack[JobKeywords],
) -> Cache:
    """Write a cache with one split's documents sorted, and return that split.

    Equal keys keep their order. A loader with `shuffle=False` reads the result as a curriculum.
    A finished output is reused, and an unfinished one is continued.

    Text is compared by its UTF-8 bytes, and lists item by item. If an attribute has the name of a
    score and is the only key, put its name in double quotes. In a joined document, only the first
    file's start token and the last one's end token stay, but a conversation keeps all its
    template's tokens.

    Args:
        cache: The cache, view or union to read, as for `open_cache`. It is never changed.
        out: The new cache's folder or URL.
        by: Keys as after SQL's ORDER BY, such as "repo, score DESC". Each is an attribute, an
            expression, or a score: `random`, `length` in tokens, `characters`, `unigram` (the mean
            log-probability of a document's tokens, by their counts in the split), the `count` of
            one token, or `position` in the split. Nulls come last.
        descending: Put the largest first, for each key that names no direction.
        join: Attributes or expressions. Documents that agree in them become one, in every split.
            `by` gives the order within it. Other attributes become lists, with an item for each.
        separator: For `join`: the token between two files, as text or an id. By default the end
            token.
        max_group_tokens: For `join`: a larger group is cut between files. By default 1,048,576.
        seed: For `random`. By default 0.
        token: For `count`: the token's text.
        token_id: For `count`: the token's id, in place of its text.
        seq_len: First cut each split's stream of tokens into documents of this length, so that
            rows are ordered. Each has its first piece's origin, and a short last row stays last.
        split: The split to sort. By default `train`, or the only one. In Python, a `Cache`
            gives its own.
        spill_dir: A local folder for one more copy of the split. By default `out`, or if that is
            a URL, the user's cache directory.
        attributes_dir: A folder with more of the cache's attributes, which are copied too.
        where: An SQL condition. Only the documents that meet it are read, in every split.
        allow_missing_attributes: Accept a union in which only some members have an attribute. The
            others' documents get null, so a condition on it leaves them all out.
        overwrite: Replace an output that differs or is damaged.
        shard_tokens: About how many tokens a shard has. It changes no batch.
        storage_options: fsspec's options for both caches.
        **job: `workers`, `executor`, `ray_address`, `share`, `shares` and `progress`.
    """
    options = JobOptions(overwrite=overwrite, **job)
    if options.in_array:
        raise TokenmillError(
            "reorder samples the keys of the whole split in one process, so it cannot run as a job "
            f"array. Leave out {option('share')} and {option('shares')}, or use "
            f"{option('executor', 'ray')}."
        )
    source = open_dataset(cache, split, storage_options, attributes_dir, where).without_erased
    by, join, descending = _one_list("by", by), _one_list("join", join), bool(descending)
    groups, terms = _terms(source, by, join, descending=descending)
    scores = sorted({term.text for term in terms if term.is_score})
    if "random" in scores:
        seed = whole_number("seed", 0 if seed is None else seed, least=0)
    elif seed is not None:
        raise TokenmillError(f"{option('seed')} is only for {option('by', 'random')}.")
    if "count" in scores:
        token_id = counted_id(source, token, token_id)
    elif token is not None or token_id is not None:
        raise TokenmillError(
            f"{option('token')} and {option('token_id')} are only for {option('by', 'count')}."
        )
    vocabulary = source.vocabulary
    if "characters" in scores and not source.tokenizer_files:
        raise TokenmillError(
            f"The cache has no tokenizer to count characters with. Use {option('by', 'length')}."
        )
    if seq_len is not None:
        seq_len = whole_number("seq_len", seq_len, least=1)
        _check_rows(source, scores, join)
        vocabulary = msgspec.structs.replace(vocabulary, before=(), after=())
    between, most = None, None
    if join:
        between = separator_id(source, separator)
        most = MAX_GROUP_TOKENS if max_group_tokens is None else max_group_tokens
        most = whole_number("max_group_tokens", most, least=1)
        refuse_joined(source, "another join")
    elif separator is not None or max_group_tokens is not None:
        raise TokenmillError(
            f"{option('separator')} and {option('max_group_tokens')} are only for {option('join')}."
        )
    for each in [source, *(source.other_splits() if join else ())]:  # before anything is written
        _expressions(each, terms)
        if join:
            _check_names_are_free(each)

    def sort(rewriting: RewriteJob, reader: Dataset) -> ShardContent:
        keys = SortKeys(
            source=reader,
            terms=terms,
            expressions=_expressions(reader, terms),
            scorers={name: make_scorer(rewriting, reader, name, seed, token_id) for name in scores},
            grouping=len(groups),
            seq_len=seq_len,
        )
        joiner = None
        if between is not None and most is not None:
            texts = {term.text for term in groups}
            shared = [name for name in reader.attributes.stored_names if quoted(name) in texts]
            joiner = Joiner(source=reader, separator=between, max_tokens=most, shared=shared)
        return DocumentSort(keys, joiner, rewriting.shard_tokens).run(rewriting)

    def work(rewriting: RewriteJob) -> tuple[list[CommitRecord], Mapping[str, int]]:
        splits = copies([source, *rewriting.other_splits], seq_len)
        for reader in list(splits) if join else [source]:
            splits[reader] = sort(rewriting, reader)
        return rewriting.write("Writing", splits), {}

    return rewrite(
        source,
        open_folder(out, storage_options),
        lambda rewriting: remaking_lost_spill(partial(work, rewriting)),
        options,
        settings={
            "command": "reorder",
            "by": by,
            "descending": descending or None,
            "join": join,
            "separator": between,
            "max_group_tokens": most,
            "seed": seed,
            "token_id": token_id,
            "seq_len": seq_len,
        },
        vocabulary=vocabulary,
        named_split=split is not None,
        allow_missing_attributes=allow_missing_attributes,
        shard_tokens=shard_tokens,
        spill_dir=spill_dir,
    )


def _one_list(keyword: str, given: Any) -> str | None:
    """One or several keys, as one text."""
    items = given if isinstance(given, list | tuple) else [] if given is None else [given]
    if not all(isinstance(each, str) and each.strip() for each in items):
        raise TokenmillError(
            f'{option_name(keyword)} takes text, such as "repo, path", not {given!r:.80}.'
        )
    return ", ".join(items) or None


def _terms(
    source: Dataset, by: str | None, join: str | None, *, descending: bool
) -> tuple[list[Term], list[Term]]:
    """The terms that make a group, and all those to sort by, which begin with them."""
    if not by and not join:
        raise TokenmillError(
            f"Say what to sort by with {option('by')}, such as {option('by', 'random')}."
        )
    attributes = source.attributes
    if by in KEYS and not join:  # this needs no DuckDB
        if by in (name.lower() for name in attributes.names):
            warn(
                f"{option('by', by)} sorts by tokenmill's own score. To sort by the attribute of "
                f"that name, pass {option('by', quoted(by))}."
            )
        return [], [Term(by, descending, is_score=True)]
    from tokenmill.prepare.reorder.expressions import parse_terms

    terms = parse_terms("by", by, attributes, descending=descending) if by else []
    groups = parse_terms("join", join, attributes, descending=descending) if join else []
    grouped = {term.text for term in groups}
    if {term.text for term in terms[: len(grouped)]} == grouped:
        return terms[: len(grouped)], terms
    if grouped & {term.text for term in terms}:
        raise TokenmillError(
            f"{option('by', by)} would put the files of one group apart. Begin it with the keys "
            f"of {option('join', join)}, or leave those out. To order the groups by a value that "
            f"their files share, name that in both, as in {option('join', 'stars DESC, repo')}."
        )
    return groups, [*groups, *terms]


def _expressions(reader: Dataset, terms: Sequence[Term]) -> dict[Term, Evaluator]:
    if all(term.is_score for term in terms):
        return {}
    from tokenmill.prepare.reorder.expressions import KeyExpression

    attributes = reader.attributes
    return {term: KeyExpression(term, attributes).keys for term in terms if not term.is_score}


def _check_rows(source: Dataset, scores: Sequence[str], join: str | None) -> None:
    if "length" in scores:
        raise TokenmillError(
            f"With {option('seq_len')}, all rows are equally long. Use "
            f"{option('by', 'characters')}."
        )
    if join:
        raise TokenmillError(f"Rows cannot be joined. Leave out {option('seq_len')}.")
    refuse_joined(source, option("seq_len"))


def _check_names_are_free(reader: Dataset) -> None:
    for name in reader.attributes.stored_names:
        if name.lower() in (JOINED_FILES, JOINED_RECORDS, JOINED_STARTS):
            raise TokenmillError(
                f"{option('join')} makes an attribute {name!r}, and {reader.location} has one "
                "already. Build the cache with another name for it."
            )
