site_name: thalweg
site_description: Train leaner, and know what helps.
# So that site/index.html opens from the disk.
use_directory_urls: false
exclude_docs: _site/
extra_css: [site.css]
hooks: [docs/_site/hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            # A docstring gives no types, and often describes a result in a sentence.
            docstring_options: { warn_missing_types: false, returns_multiple_items: false }
            extensions: [docs/_site/doctests.py]
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

# The hook adds the reference and the examples.
nav:
  - Start: index.md
  - Which method: which.md
  - Limits: limits.md
  - Guides:
      - Installing: install.md
      - From rows to a served model: tutorial.md
      - Fine-tuning: finetune.md
      - Coming from TRL, Axolotl or Unsloth: migrating.md
      - Troubleshooting: troubleshooting.md
      - Will it fit?: fit.md
      - Training data: data.md
      - Models: models.md
      - Evaluating: evaluate.md
      - Using and sharing a model: serving.md
      - Config files and trackers: iterating.md
      - In your own Trainer: trainers.md
      - A loss in less memory: lm.md
      - On a GPU: gpu.md
      - Several machines: machines.md
      - Fair comparison: compare.md
      - Checking the papers: verify.md
      - Methods together: together.md
      - Control programs: evolve.md
      - Tables of numbers: tables.md
      - Graphs and hypergraphs: graphs.md
  - Methods:
      - methods/spectral.md
      - methods/absignsgd.md
      - methods/instant.md
      - methods/safedpo.md
      - methods/seesaw.md
      - methods/late-switch.md
      - methods/align-sam.md
      - methods/adaptive-regularization.md
      - methods/harmonic.md
      - methods/reshuffle-romberg.md
      - methods/wild-diffusion.md
      - methods/econtrol.md
      - methods/fedexprox.md
      - methods/equivariant.md
      - methods/neural-collapse.md
      - methods/implicit-bias.md
      - methods/sparsify.md
      - methods/neighbors.md
      - methods/completion.md
      - methods/mles.md
  - Look up:
      - Benchmarks: benchmarks.md
      - Measurements of the methods: measurements.md
      - Details of the methods: details.md
      - Stored formats: formats.md
      - Commands: commands.md
      - Contributing: contributing.md
