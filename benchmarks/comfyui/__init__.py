"""A real ComfyUI on loopback, with random models, and the race between its gain and the library's."""
