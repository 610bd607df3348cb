# micromamba create -f environment.yml   (or conda env create), from the project's folder.
# pip installs the libraries, so that their versions are those of `make study`.
name: morl-prompt
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[lab,dev]
