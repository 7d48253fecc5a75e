"""Loads a page in headless Chromium."""

import os
import shutil
import subprocess

import pytest


def page_after_loading(path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium")
    quiet = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    quiet += ["--disable-component-update", "--disable-sync", f"--user-data-dir={path.parent / 'browser'}"]
    quiet += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [browser, "--headless", *quiet, "--virtual-time-budget=60000", "--dump-dom", path.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
