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
  - Build:
      - Building a cache: building.md
      - Sources: sources.md
      - Tokenizers: tokenizers.md
      - Conversations: conversations.md
      - Cleaning and filtering: cleaning.md
      - Attributes: attributes.md
      - Views: views.md
      - From a raw crawl to a training view: curation.md
      - Quality rules: quality.md
      - Near-duplicates: duplicates.md
      - Contamination: contamination.md
      - Removing repeats and reordering: rewriting.md
      - Importing and exporting: converting.md
      - Past one machine: scale.md
      - Cramming's recipe: cramming.md
  - Load:
      - Loading: loading.md
      - Packing: packing.md
      - Batches: batches.md
      - Mixtures: mixtures.md
      - Stages: stages.md
      - Repairing a run: repair.md
      - Streams: streams.md
      - Training: training.md
      - Long contexts: long-contexts.md
      - The loss of each source: evaluation.md
      - Recipes: recipes.md
      - Inspecting a run: inspecting.md
      - Searching for a phrase: search.md
      - Extending: extending.md
  - Coming from:
      - Mistral: coming-from/mistral.md
      - ELECTRA: coming-from/electra.md
      - Cramming: coming-from/cramming.md
      - Composer: coming-from/composer.md
      - MaxText: coming-from/maxtext.md
  - Reference:
      - Guarantees: guarantees.md
      - Python API: api.md
      - The cache format: format.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md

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
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
