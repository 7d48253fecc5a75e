# For `--sdm conda`: base.yaml, and what models need.
channels:
  - conda-forge
dependencies:
  - python =3.11
  - pip
  - pip:
      - av >=14
      - indexed-gzip >=1.10
      - msgspec >=0.19
      - numpy >=2.0
      - pyarrow >=21
      - pyloudnorm >=0.2
      - pyyaml >=6
      - soundfile >=0.13
      - soxr >=1.0
      - threadpoolctl >=3.5
      - xxhash >=3.5
      - huggingface-hub >=1.0
      - librosa >=0.11
      - lilcom >=1.8
      - onnxruntime >=1.18
      - phonemizer >=3.3
      - safetensors >=0.4
      - sentencepiece >=0.2
      - silero-vad ==6.3
      - torch >=2.6
      - torchaudio >=2.6
      - transformers >=5.5,<6
