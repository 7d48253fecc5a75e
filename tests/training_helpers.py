"""Runs a script on two ranks."""

import json
import os
import subprocess
import sys


def torchrun(script, folder, *arguments):
    """Return what each rank wrote to RANK.json."""
    (folder / "ranks.py").write_text(script)
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *options,
            "--local-addr=127.0.0.1",
            "ranks.py",
            *arguments,
        ],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
