"""Limits on the processor time of a piece of code."""

import contextlib
import gc
import time


@contextlib.contextmanager
def taking_under(seconds):
    """The collector is off meanwhile: one pass over what earlier tests left can take a second."""
    gc.disable()
    try:
        began = time.thread_time()
        yield
        taken = time.thread_time() - began
    finally:
        gc.enable()
    assert taken < seconds, f"it took {taken:.3f} s"
