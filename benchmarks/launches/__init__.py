"""Count a denoising step's kernel launches, bytes and host waits, with no GPU."""
