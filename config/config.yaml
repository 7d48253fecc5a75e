# yaml-language-server: $schema=config.schema.json
# The example: filterbanks of the bundled corpus. docs/config.md lists every key.
output: results
shard_size: 8   # the default is 1000; the example has only 24 items

sources:
  example: example/corpus

features:
  fbank: {extractor: fbank, bins: 80}
