import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.prepare.jobs.partitioned_sort import PartitionedSort, Records, Run, even_starts
from tokenmill.prepare.jobs.spill import SpillFolder


@settings(max_examples=25)
@given(
    sizes=st.lists(st.integers(0, 30), min_size=1, max_size=12),
    partitions=st.integers(1, 14),
    fan_out=st.sampled_from([2, 3, 256]),
)
def test_a_partition_gets_its_records_in_the_order_of_their_runs(sizes, partitions, fan_out):
    random = np.random.RandomState(0)
    keys = [np.sort(random.randint(0, 2**64, size, np.uint64)) for size in sizes]

    def make_run(run):
        records = Records([keys[run], np.full(sizes[run], run, np.int8)])
        return Run(records, even_starts(keys[run], partitions))

    with tempfile.TemporaryDirectory() as name, Job(JobOptions(progress=False)) as job:
        sort = PartitionedSort(
            folder=SpillFolder(Path(name)),
            runs=len(sizes),
            partitions=partitions,
            empty=Records([np.empty(0, np.uint64), np.empty(0, np.int8)]),
            fan_out=fan_out,
        )
        sort.spill_runs(job, "Sorting", make_run, 0)
        assert len(list(Path(name).iterdir())) == 1  # earlier passes leave nothing
        for partition in range(partitions):
            expected = [
                (key, run)
                for run, own in enumerate(keys)
                for key in own.tolist()
                if key * partitions >> 64 == partition
            ]
            found = (array.tolist() for array in sort.read(partition).arrays)
            assert list(zip(*found, strict=True)) == expected
