class EmulationError(Exception):
    """A kernel did not build, broke a rule of the hardware, deadlocked, or used an instruction that has no model."""
