"""One S3 server on loopback for all the tests of a process, since it takes seconds to start."""

import atexit
import functools
import os
import runpy
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pytest
from helpers import ROOT


@functools.cache
def _started():
    atexit.register((stack := ExitStack()).close)
    s3_server = runpy.run_path(ROOT / "benchmarks/seaweed.py")["s3_server"]
    return stack.enter_context(s3_server(Path(stack.enter_context(TemporaryDirectory())) / "server"))


@contextmanager
def s3_options():
    """Yield the `storage_options`. Meanwhile the environment has them too, as commands need."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH, as an S3 server")
    options = _started()
    names = {
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_ENDPOINT_URL": "endpoint_url",
    }
    environment = {variable: options[name] for variable, name in names.items()}
    with mock.patch.dict(os.environ, environment | {"AWS_EC2_METADATA_DISABLED": "true"}):
        yield options
