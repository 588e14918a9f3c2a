# From the repository's root:  conda env create -f environment.yml
# Triton is built for Linux only. Elsewhere, delete its line: only lessons 07 to 10 and 15 need it.
name: flashlab
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu>=2.11 # pytorch-gpu on a machine with an NVIDIA card
  - triton>=3.6,<3.10
  - numpy
  - matplotlib-base
  - click
  - rich
  - cloudpickle
  - jupyterlab
  - ipywidgets
  - jinja2
  - psutil
  - nbval
  - pytest
  - transformers>=5.17
  - pip
  - pip:
      - --editable .
      - landlockpy>=0.2,<0.3; sys_platform == 'linux'
      - seccompy>=0.2,<0.3; sys_platform == 'linux'
