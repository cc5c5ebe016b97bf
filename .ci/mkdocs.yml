site_name: leapwatch
docs_dir: ../docs
site_dir: ../site
theme:
  name: readthedocs
  # It would be loaded from another site.
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Getting started: index.md
  - Sampling:
      - watch.md
      - bar.md
      - live.md
      - stopping.md
      - parallel.md
      - other-inference.md
      - trace.md
  - Finding the cause:
      - check.md
      - benchmark.md
      - diagnose.md
      - findings.md
      - replay.md
      - plots.md
  - Curing it:
      - tune.md
      - cache.md
      - compare.md
  - Other tools:
      - pymc.md
      - other-samplers.md
      - command.md
  - Background:
      - timing.md
      - measurements.md
      - peers.md
      - contributing.md
  - api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            inherited_members: true
            filters: ["!^_"]
