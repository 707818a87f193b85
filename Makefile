PYTHON ?= python3
TOKENIZER ?= bytes
BIN := .venv/bin
JOBS ?= building switching conversations loading unions views scores packing stages seen streaming adapters long_contexts remote rewrite erasing curation lines quality classifiers agreement chart
CORPORA = $(if $(PROSE),--prose "$(PROSE)") $(if $(CODE),--code "$(CODE)")

TRAINERS ?= composer lightning litgpt maxtext megatron_lm torchtitan

.PHONY: demo quick test trainers families lint reference docs figures bench

demo: .venv/has-core
	$(BIN)/python examples/demo.py --tokenizer "$(TOKENIZER)" $(if $(DATA),--data "$(DATA)")

# About two minutes on 2 cores: the core and the main path through each part, with no servers or models.
QUICK = golden cache load ordering packing stages views unions cli extending cleaning \
	batching/test_layouts.py batching/test_masks.py build/test_build.py build/test_reuse.py \
	attributes/test_annotate.py convert/test_export.py rewrite/test_reorder.py \
	sources/test_formats.py tokenization/test_encoding.py recipes/test_recipes.py
quick: .venv/has-test .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist loadfile $(QUICK:%=tests/%)

# Ray gives up on a start that takes 15 seconds, so its tests get the machine to themselves.
test: .venv/has-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile -m "not alone"
	$(BIN)/pytest -m alone

# These trainers' requirements conflict, so each has an environment of its own.
trainers: $(TRAINERS:%=.venv-trainers/%/ready)
	for name in $(TRAINERS); do \
		.venv-trainers/$$name/bin/python -m pytest tests/trainers/test_$$name.py || exit; \
	done

# Megatron-LM and MaxText need Python 3.12.
.venv-trainers/%/ready: tests/trainers/%.txt pyproject.toml | .venv/has-uv
	$(BIN)/uv venv --quiet --clear --python 3.12 $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable . --requirements $< \
		--excludes tests/trainers/excluded.txt pytest pytest-timeout hypothesis
	touch $@

.venv/has-uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	touch $@

# Every family of decoders and encoders in transformers, under the Trainer.
families: .venv/has-test
	TOKENMILL_EVERY_FAMILY=1 $(BIN)/pytest -s tests/integrations/test_isolation.py -k every_family

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/has-test
	$(BIN)/python scripts/reference.py

docs: .venv/has-docs
	$(BIN)/mkdocs build --strict

# The README's figures. Each contender runs once, unless FLAGS has `--repeats N`.
FIGURES = $(CORPORA) --repeats 1 $(FLAGS) --only
figures: .venv/has-test
	$(BIN)/python benchmarks/building.py $(FIGURES) code prose
	$(BIN)/python benchmarks/loading.py $(FIGURES) shuffled checksums cold
	$(BIN)/python benchmarks/streaming.py $(FIGURES) speed
	$(BIN)/python benchmarks/curation.py $(FIGURES) duplicates contamination
	$(BIN)/python benchmarks/chart.py $(FLAGS)

# A job that fails does not cost the rest of so long a run.
bench: .venv/has-test
	for job in $(JOBS); do \
		$(BIN)/python benchmarks/$$job.py $(CORPORA) $(FLAGS) || failed="$$failed $$job"; \
	done; [ -z "$$failed" ] || { echo "These jobs failed:$$failed" >&2; exit 1; }

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter core,$*),,[$*])"
	touch $@
