"""The default head: a Gaussian process on the frozen encoders."""
