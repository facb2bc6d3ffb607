"""Worker processes under torchrun, which communicate over the loopback interface only."""

import os
import subprocess
import sys

from support.paths import TESTS_DIRECTORY

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def launch_torchrun(*arguments, worker_count=2, options=(), preload=None, **popen_options):
    """Start a script. Standard output and error share one pipe.

    With `preload`, the launcher imports that module and forks the workers, so that they start at once.
    """
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    launcher = "-m", "torch.distributed.run"
    if preload and sys.platform == "linux":
        code = f"import {preload}, torch.distributed.run; torch.distributed.run.main()"
        launcher = "-c", code, "--start-method=fork", "--run-path"
    command = [sys.executable, *launcher, f"--nproc-per-node={worker_count}", *rendezvous]
    python_path = os.pathsep.join(filter(None, [str(TESTS_DIRECTORY), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [*command, *options, *map(str, arguments)],
        env=os.environ
        | {"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE, "OMP_NUM_THREADS": "1", "PYTHONPATH": python_path},
        **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | popen_options,
    )


def wait_for_output(process):
    """Return the output of `process`, asserting that it exits with code 0."""
    try:
        output, _ = process.communicate(timeout=400)
    finally:
        process.terminate()
    assert process.returncode == 0, output
    return output
