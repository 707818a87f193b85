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
  - Getting started:
      - Installing: install.md
      - A whole recipe: whole-recipe.md
      - Building a cache: building.md
      - Loading: loading.md
      - Training: training.md
  - Preparing data:
      - From a raw crawl to a training view: curation.md
      - Preparing from a recipe: preparing.md
      - Views: views.md
      - Choosing by score: scores.md
      - Unions, and a corpus that grows: unions.md
      - Attributes: attributes.md
      - Conversations: conversations.md
      - Cleaning and filtering: cleaning.md
      - Building from a cache: rebuilding.md
      - Editing text: edits.md
      - Removing repeats and reordering: rewriting.md
      - Importing and exporting: converting.md
      - Past one machine: scale.md
  - Running:
      - Mixtures: mixtures.md
      - Stages: stages.md
      - Long contexts: long-contexts.md
      - Other trainers: trainers.md
      - The loss of each source: evaluation.md
      - Inspecting a run: inspecting.md
      - Searching for a phrase: search.md
      - Repairing a run: repair.md
      - Erasing documents: erasing.md
      - Streams: streams.md
      - Extending: extending.md
  - Reference:
      - Sources: sources.md
      - Tokenizers: tokenizers.md
      - Quality rules: quality.md
      - Classifiers: classifiers.md
      - Near-duplicates: duplicates.md
      - Contamination: contamination.md
      - Packing: packing.md
      - Batches: batches.md
      - Recipes: recipes.md
      - Commands: reference/commands.md
      - Python API: reference/api.md
      - The cache format: format.md
      - Guarantees: guarantees.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
  - Coming from:
      - Alternatives: alternatives.md
      - Mistral: coming-from/mistral.md
      - ELECTRA: coming-from/electra.md
      - Cramming: coming-from/cramming.md
      - Composer: coming-from/composer.md
      - MaxText: coming-from/maxtext.md
      - Cramming's recipe: cramming.md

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
