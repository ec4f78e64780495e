# The checks of `.ci/run` that take seconds. They use the tools of the active environment.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^inspector/.*\.py$
        pass_filenames: false
      - id: layers
        name: import layers
        entry: lint-imports
        language: system
        files: ^inspector/.*\.py$
        pass_filenames: false
      - id: biome
        name: biome
        entry: npx --yes @biomejs/biome@2.2.4 lint --error-on-warnings
        language: system
        files: \.(js|css)$
        pass_filenames: false
