"""Runs first in every Python process that the tests start, Ray's too.

Those processes spend most of their time importing, and the garbage collector takes an eighth of it.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
