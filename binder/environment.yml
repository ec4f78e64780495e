name: inspector
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - cxx-compiler
  - graphviz
  - pytorch-cpu>=2.13
  - jupyterlab
