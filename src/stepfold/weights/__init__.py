"""Where a graph's weights are at call time, and how a change to them is noticed."""
