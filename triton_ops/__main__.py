"""The command line."""

import argparse
import os
import subprocess
import sys

import torch

from triton_ops import _compat
from triton_ops.testing.cases import built_in_cases
from triton_ops.testing.check import run_cases


def _check() -> int:
    if _compat.INTERPRETING:
        print("Running the kernels in Triton's interpreter, at small sizes: results, not speed.\n")
    elif torch.cuda.is_available():
        print(f"Running on {torch.cuda.get_device_name()}.\n")
    else:
        print("No GPU found.", flush=True)
        # Triton reads this variable when it is imported, which has already happened here.
        environment = {**os.environ, "TRITON_INTERPRET": "1"}
        return subprocess.run([sys.executable, "-m", "triton_ops", *sys.argv[1:]], env=environment).returncode
    device = "cpu" if _compat.INTERPRETING else "cuda"
    return 0 if run_cases(built_in_cases(device), timed=device == "cuda") else 1


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m triton_ops")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("check", help="compare built-in cases with eager PyTorch").set_defaults(run=_check)
    status: int = parser.parse_args().run()
    return status


if __name__ == "__main__":
    sys.exit(_main())
