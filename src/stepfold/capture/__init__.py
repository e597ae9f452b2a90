"""Learn a call's graph, and what it depends on, from the call that really runs."""
