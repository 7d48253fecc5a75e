# For `--sdm conda`. featshard itself comes from the Python that runs Snakemake.
channels:
  - conda-forge
dependencies:
  - python =3.11
  - pip
  - pip:
      - av >=14
      - chardet >=7.7
      - ijson >=3.3
      - indexed-gzip >=1.10
      - msgspec >=0.19
      - numpy >=2.0
      - platformdirs >=4
      - psutil >=5.9
      - pyarrow >=21
      - pyloudnorm >=0.2
      - pyyaml >=6
      - rich >=13
      - ruamel.yaml >=0.18
      - soundfile >=0.13
      - soxr >=1.0
      - threadpoolctl >=3.5
      - xxhash >=3.5
