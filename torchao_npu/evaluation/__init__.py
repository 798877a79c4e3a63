"""Measuring a model: its accuracy on a text, and its back ends."""
