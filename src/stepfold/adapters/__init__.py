"""The only code that knows particular models by name."""
