# `mkdocs serve` shows the manual, and `mkdocs build --strict` writes it to site/.
site_name: compile-inspector
site_description: See what torch.compile and PyTensor did, from source line to kernel.
use_directory_urls: false

theme:
  name: material
  # The default fonts would be fetched from another host.
  font: false
  icon:
    logo: material/magnify-scan
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.top
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Switch to light mode }

extra_css: [site.css]
hooks: [scripts/site_pages.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, inspector, notebooks]

plugins:
  - search:
      # Also split at dots and brackets, so that `mark_dynamic` finds `torch._dynamo.mark_dynamic(x)`.
      separator: '[\s\-,:;=!()\[\]"`/]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Reads the source and imports nothing, so the site builds without torch.
            allow_inspection: false
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

markdown_extensions:
  - tables
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # GitHub's anchors, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# scripts/site_pages.py adds index.md, changelog.md, contributing.md and notebooks/.
nav:
  - Home: index.md
  - Tasks:
      - Recompiles and graph breaks: causes.md
      - Fix and prove: fix.md
      - Profile: profile.md
      - Tune: tune.md
      - Slow compiles: compile-time.md
      - Wrong results: results.md
      - Scripts, clusters and CI: recordings.md
      - Coding agents: agents.md
  - Tutorials:
      - notebooks/01_quickstart.md
      - notebooks/02_recompiles.md
      - notebooks/03_pytensor.md
      - notebooks/04_jax.md
      - notebooks/05_tracing.md
      - notebooks/06_functionalization.md
      - notebooks/07_dispatch.md
      - notebooks/08_profile.md
      - notebooks/09_pymc.md
      - notebooks/10_check.md
      - notebooks/11_tune.md
      - notebooks/dashboard.md
  - Reference:
      - Python API and magics: api.md
      - Command line: cli.md
      - Dashboard: dashboard.md
      - Compile cache: cache.md
      - Compiler steps: steps.md
      - Kernel fusion: fusion.md
      - PyTensor: pytensor.md
      - Tracing and functionalization: fx.md
      - GPUs, DDP and Colab: gpus.md
      - Doctor: doctor.md
      - File format: file-format.md
      - Performance: performance.md
  - Project:
      - Changelog: changelog.md
      - Contributing: contributing.md
      - Architecture: architecture.md
