"""Methods that trade quality for speed, and the search that keeps them above a floor. Only `warmup` turns them on."""

METHODS = ("steps", "features", "guidance", "int8", "bf16", "fp16", "fp8")
