"""The Ray job that pulls the backbone and registers NAME-BUDGET for each budget.

python jobs/finetune.py PIPELINE.yaml [dotted.key=value ...]
"""

import sys

from tabtransformer.cli import main

if __name__ == "__main__":
    main(["finetune", *sys.argv[1:]])
