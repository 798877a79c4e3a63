"""Fitting transforms and weights to data, one block of the model at a time."""

from .report import Report
from .run import calibrate_, calibrate_streamed

__all__ = ["Report", "calibrate_", "calibrate_streamed"]
