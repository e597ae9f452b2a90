"""A policy's whole sampling loop as one stage."""
