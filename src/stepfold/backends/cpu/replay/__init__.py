"""What a CUDA graph does, on the CPU: record a small engine's launches once, and then repeat them without its Python.

One run is made on memory that the engine keeps. Views then cost nothing, and kernels and copies that follow one another
are launched from native code. Torch's other operators run between them as before, and copy their results into place.
"""

# An engine that has answered this often will probably go on, and pay back the slower run that records it.
PLAIN_CALLS = 4
