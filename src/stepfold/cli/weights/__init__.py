"""Read users' model files, so that each key is either used or named."""
