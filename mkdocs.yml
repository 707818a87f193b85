site_name: tokenmill
site_description: Raw text to training batches for language-model pretraining, with exact resume.

theme:
  name: material
  font: false # the system's fonts, so that a page asks no other host for anything
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - Overview: index.md
  - Start:
      - Installing: start/install.md
      - Quick start: start/quick-start.md
      - Concepts: start/concepts.md
      - A whole recipe: whole-recipe.md
  - Preparing text:
      - Building a cache: guides/building.md
      - Cleaning and editing text: guides/cleaning.md
      - Conversations: guides/conversations.md
      - Importing and exporting: guides/converting.md
      - Past one machine: guides/scale.md
  - Curating:
      - From a crawl to a mixture: guides/curation.md
      - Attributes: guides/attributes.md
      - Views and unions: guides/views.md
      - Duplicates: guides/duplicates.md
      - Contamination: guides/contamination.md
      - Scores: guides/scores.md
      - Ordering and joining: guides/reordering.md
      - A corpus that changes: guides/changing-corpus.md
      - Excluding and erasing: guides/erasing.md
  - Running:
      - Loading: guides/loading.md
      - Mixtures: guides/mixtures.md
      - Stages and long contexts: guides/stages.md
      - Recipes: guides/recipes.md
      - Training: guides/training.md
      - Other trainers: guides/trainers.md
      - Inspecting a run: guides/inspecting.md
      - Streams: guides/streams.md
      - Extending: guides/extending.md
      - Migrating: guides/migrating.md
      - Troubleshooting: guides/troubleshooting.md
  - Reference:
      - Commands: reference/commands.md
      - Recipe keys: reference/recipe-keys.md
      - Python API: reference/api.md
      - Sources: reference/sources.md
      - Tokenizers: reference/tokenizers.md
      - Quality rules: reference/quality.md
      - Packing: reference/packing.md
      - Batches: reference/batches.md
      - Benchmarks: benchmarks.md
      - Alternatives: alternatives.md
  - Contributing:
      - Architecture: architecture.md
      - Testing: testing.md
      - The cache format: format.md
      - Guarantees: guarantees.md

# With --strict, a page outside the nav or a link to no heading fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
