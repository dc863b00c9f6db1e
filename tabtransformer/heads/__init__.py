"""The heads, which turn a backbone's view of a row into a prediction."""
