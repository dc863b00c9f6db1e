"""The Ray job that builds the vocabulary, pretrains and registers NAME-backbone.

python jobs/pretrain.py PIPELINE.yaml [dotted.key=value ...]
"""

import sys

from tabtransformer.cli import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
