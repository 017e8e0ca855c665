#!/usr/bin/env python
"""Train or evaluate a causal language model. The same as `flax-clm train`; `--help` lists the flags."""

import sys

from flax_clm.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
