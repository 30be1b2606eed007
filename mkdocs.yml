site_name: jaxsync
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]
            docstring_options: {warnings: false}
nav:
  - index.md
  - install.md
  - batch-norm.md
  - pytorch.md
  - training.md
  - optimizers.md
  - compilation.md
  - rows.md
  - checkpoints.md
  - hosts.md
  - parallel.md
  - trees.md
  - migrating.md
  - bridge.md
  - weights.md
  - operators.md
  - conformance.md
  - performance.md
  - api/index.md
  - contributing.md
