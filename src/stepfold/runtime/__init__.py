"""What answers a call: the stage, its router, the check, and the run."""
