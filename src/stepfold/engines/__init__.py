"""From a recording to loaded engines: plan, budget, fold and load."""
