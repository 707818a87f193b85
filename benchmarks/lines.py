"""`RepeatedLines` beside Dolma's paragraph deduper.

Sections: prose, code.
"""

import json
import sysconfig
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path

import harness
from harness import CORES, Sample

MIN_LENGTH = 20  # the default of RepeatedLines
BYTES_FOR_A_LINE = 60  # no corpus here has more distinct lines than its size over this
FALSE_POSITIVE_RATE = 0.01  # far looser than Dolma's own recipes, so that it hashes less


def dolma_dedupe(config):
    """Call Dolma's Rust directly. Importing its package takes seconds, and downloads a model."""
    [library] = Path(sysconfig.get_path("platlib"), "dolma").glob("dolma.*.so")
    spec = spec_from_loader("dolma", ExtensionFileLoader("dolma", str(library)))
    module_from_spec(spec).deduper_entrypoint(json.dumps(config))


def run_dolma(bench, name):
    """Its fastest way: plain files, a thread for each core, and a small Bloom filter."""
    work = bench.scratch("dolma")
    (work / "documents").mkdir(parents=True)
    for file in bench.files(name):
        (work / "documents" / file.name).symlink_to(file)
    config = {
        "documents": [str(work / "documents" / "*.jsonl")],
        "work_dir": {"input": str(work / "in"), "output": str(work / "out")},
        "dedupe": {
            "name": "lines",
            "paragraphs": {"attribute_name": "spans"},
            "min_length": MIN_LENGTH,
            "skip_empty": True,
        },
        "bloom_filter": {
            "file": str(work / "filter"),
            "size_in_bytes": 0,
            "read_only": False,
            "estimated_doc_count": int(bench.megabytes(name) * 1e6 / BYTES_FOR_A_LINE),
            "desired_false_positive_rate": FALSE_POSITIVE_RATE,
        },
        "processes": CORES,
    }
    env = {"AWS_EC2_METADATA_DISABLED": "true"}  # it sets up an S3 client even for local files
    return bench.call(dolma_dedupe, config, python=bench.peer("dolma"), env=env)


def compare_on(bench, name):
    cache, size = bench.cache(name), bench.megabytes(name)
    words = "annotate", cache, "repeated-lines", "--overwrite", "--workers", CORES
    found = []

    def annotate(*more):
        elsewhere = "--attributes-dir", bench.scratch("attributes")
        return bench.tokenmill(*words, *elsewhere, *more, python=bench.peer("fresh"))

    def ours():
        found.append(run := annotate())
        return Sample(size / run.seconds, run.total_memory)

    def theirs():
        run = run_dolma(bench, name)
        return Sample(size / run.seconds, run.total_memory)

    annotate("--where", "document = 0")  # compiling happens once on a machine, so it is not timed
    title = f"Marking the repeated lines of {size:,.0f} MB of {name}"
    speeds = bench.compare(title, "MB/s", {"tokenmill": ours, "Dolma": theirs})
    bench.target("against Dolma", speeds["tokenmill"] / speeds["Dolma"], at_least=1)
    marked = 0
    for file in (bench.work / "dolma" / "attributes" / "lines").iterdir():
        with open(file, encoding="utf-8") as lines:
            marked += sum(len(json.loads(line)["attributes"].get("spans", ())) for line in lines)
    print(f"- tokenmill: {found[-1].value.splitlines()[1].strip()}")
    print(f"- Dolma, with indentation in a line and with false positives: {marked:,}")


def main(bench):
    for name in "prose", "code":
        if bench.wants(name):
            compare_on(bench, name)


if __name__ == "__main__":
    harness.run(main)
