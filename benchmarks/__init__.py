"""Races whole requests on stepfold and its peers. Run `python -m benchmarks --help`."""
