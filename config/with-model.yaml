# yaml-language-server: $schema=config.schema.json
# The example with a real model (a download of 380 MB). After `make example`, only the new feature runs.
output: results
shard_size: 8

sources:
  example: example/corpus

features:
  fbank: {extractor: fbank, bins: 80}
  wav2vec2: {extractor: ssl, model: facebook/wav2vec2-base-960h, dtype: float16, shards_per_job: 3}
