# `make docs` builds the manual into site/. Neither the build nor the pages fetch anything.
site_name: envloom
use_directory_urls: false  # so that the pages can be opened as files
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]

nav:
  - Home: index.md
  - Installing: install.md
  - Windows: windows.md
  - Tutorial: tutorial.md
  - Migration: migration.md
  - Envs and steps:
      - semantics.md
      - agents.md
      - arrays.md
      - third-party.md
      - workers.md
      - faults.md
      - checkpoints.md
      - snapshots.md
      - viewing.md
  - Training:
      - training.md
      - normalisation.md
      - masks.md
      - levels.md
      - adapters.md
      - minari.md
      - examples.md
  - Built-in envs:
      - atari.md
      - procgen.md
      - kernels.md
      - compiled.md
  - Beyond one script:
      - clusters.md
      - cli.md
      - serving.md
      - ray.md
  - Look up:
      - reference.md
      - glossary.md
      - speed.md
      - architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: repository/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that a git host gives to headings, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            extensions: [docs/hooks.py]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true
