"""What every layer uses: options, the store, calls, tensors, timing, and torch's private interfaces."""
