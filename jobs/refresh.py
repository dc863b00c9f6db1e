"""The Ray job that takes in new rows and labels: it pretrains on, refits and holds the contest.

python jobs/refresh.py PIPELINE.yaml [dotted.key=value ...]
"""

import sys

from tabtransformer.cli import main

if __name__ == "__main__":
    main(["refresh", *sys.argv[1:]])
