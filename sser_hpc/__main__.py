"""python -m sser_hpc, which is the sser-hpc command."""

import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # the current directory, where an untrusted model may have brought code

    from sser_hpc.cli.main import app

    app(prog_name="sser-hpc")
