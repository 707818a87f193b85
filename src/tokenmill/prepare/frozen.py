"""Definitions that decide a stream's batches, its saved state or a cache's shards.

None may change, or a released run would resume on other batches; `tests/golden` pins them. Sizes
that only tune speed or memory stay beside the code that uses them.
"""

# A block of records ends once it holds this much. A stream cuts its slices from blocks.
BLOCK_BYTES = 2**20
RECORD_BYTES = 16  # counted for each parsed record, beside its characters or ids
ID_BYTES = 4  # counted for each ready-made id

# Files are cut into ranges, which a stream shuffles, and joined into units, which become shards.
HEAD_BYTES = 4096  # the start of a file that shows its format, and whether it can be cut
EXPANSION = 4  # what a compressed file is assumed to grow by
FILE_BYTES = 1024  # counted for each file, so that tiny files are shared out too
SHORTEST_RANGE = 16  # longer than a byte order mark
TAIL_DIVISOR = 4  # a last range of at most a quarter of the size joins the one before
BOUNDED_UNITS = 2  # a range known to be within this many times the size makes one shard

# A block's digest is in saved states and commit records. It covers each bad record's message,
# under this key, so those messages are frozen too.
PROBLEM_KEY = "problem"
