site_name: jaxsim
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  hooks.py
  __pycache__
not_in_nav: /notebooks/*
hooks: [docs/hooks.py]
extra_css: [style.css]
extra:
  generator: false

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

nav:
  - Getting started:
      - Overview: index.md
      - models.md
      - inputs.md
      - capture.md
      - recipes.md
      - answers.md
  - Training:
      - training.md
      - small-batches.md
      - PyTorch: pytorch.md
      - trainers.md
      - regularisers.md
  - Comparing:
      - measures.md
      - reading-a-score.md
      - prediction.md
      - scale.md
      - results.md
      - own-measures.md
  - Reference:
      - api.md
      - definitions.md
      - formats.md
      - accuracy.md
      - performance.md
      - accelerators.md
      - CHANGELOG.md
      - CONTRIBUTING.md

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.arithmatex: { generic: true, tex_inline_wrap: ["", ""], tex_block_wrap: ["", ""] }
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: ["docs/hooks.py:PlainDocstrings"]
            heading_level: 3
            members_order: alphabetical
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
            show_bases: false
            show_labels: false
            line_length: 100
            filters: ["!^_"]
