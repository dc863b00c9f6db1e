"""Tests that share one embedded Ray, in their own process."""
