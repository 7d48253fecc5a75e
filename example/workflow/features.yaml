output: results
sources:
  speech: corpus   # the rule `fetch` makes it, so it is planned after that
features:
  fbank: {extractor: fbank}
