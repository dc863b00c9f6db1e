"""This process's terminal and signals."""
