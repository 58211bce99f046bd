site_name: Kinetic for Airflow
site_description: Run an Airflow task on a TPU, a GPU or this machine with one decorator.
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [dev/site_hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            # A class also documents the arguments that it inherits.
            docstring_options: { warn_unknown_params: false, warnings: false }
            docstring_section_style: list
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

not_in_nav: source/**
nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/script-to-task.md
      - guides/own-code.md
      - guides/keras.md
      - guides/gemma.md
      - guides/transformers.md
      - guides/trl.md
      - guides/several-gpus.md
      - guides/checkpoints.md
      - guides/testing.md
      - guides/retraining.md
      - guides/provenance.md
      - guides/batch-inference.md
      - guides/slow-or-stuck.md
      - guides/mlflow.md
      - guides/gke.md
      - guides/eks.md
      - guides/own-cluster.md
      - guides/production.md
  - Reference:
      - reference/options.md
      - reference/accelerators.md
      - reference/connection.md
      - reference/cli.md
      - reference/api.md
      - reference/tasks.md
      - reference/commands.md
      - reference/scripts.md
      - reference/code.md
      - reference/files.md
      - reference/requirements.md
      - reference/data.md
      - reference/outputs.md
      - reference/checkpoints.md
      - reference/frameworks.md
      - reference/distributed.md
      - reference/batch.md
      - reference/provenance.md
      - reference/cache.md
      - reference/cache-volume.md
      - reference/fallback.md
      - reference/monitoring.md
      - reference/debugging.md
      - reference/clusters.md
      - reference/faults.md
      - reference/troubleshooting.md
      - reference/limits.md
      - reference/security.md
      - reference/compatibility.md
  - Design notes:
      - design/architecture.md
      - design/performance.md
      - design/development.md
