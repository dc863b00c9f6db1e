"""From a text to a few numbers. `columns/text.py` makes features of them."""
