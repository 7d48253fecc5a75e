"""Downloads and unpacks a corpus. The default is Mini LibriSpeech's dev-clean-2."""

import tarfile
from urllib.request import urlopen

with urlopen(snakemake.params.url) as reply, tarfile.open(fileobj=reply, mode="r|*") as archive:
    archive.extractall(snakemake.output[0], filter="data")
