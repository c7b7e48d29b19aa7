site_name: mvba
site_description: Train object-centric models, and measure binding in any vision model
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]
markdown_extensions: [tables, pymdownx.superfences, toc]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            preload_modules: [datamodules]
            show_root_heading: true
            show_source: false
            heading_level: 3
            merge_init_into_class: true
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
nav:
  - index.md
  - tutorial.md
  - Guides: [your_model.md, data.md, studies.md, probing.md, photographs.md, video.md, python.md, gpu.md]
  - Reference: [config.md, training.md, model.md, metrics.md, tasks.md, api.md, glossary.md]
  - Results: [scorecard.md, findings.md, reproduced.md, results/README.md]
  - Project: [changelog.md, contributing.md]
