"""Settles the choice of config by measurement, on the user's own device."""

from jax_mma.runtime.table import Tuning
from jax_mma.tuning.search import Recorder, tune, tune_recorded

__all__ = ["Recorder", "Tuning", "tune", "tune_recorded"]
