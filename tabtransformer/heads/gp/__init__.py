"""The default head: a Gaussian process on the frozen encoders.

docs/reference/method.md#the-default-head explains it.
"""
