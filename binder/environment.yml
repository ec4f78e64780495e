name: inspector
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - cxx-compiler
  - graphviz
  - pytorch-cpu>=2.13
  - jupyterlab
