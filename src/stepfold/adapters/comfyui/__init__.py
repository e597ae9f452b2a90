"""Nodes for ComfyUI. Its modules are imported only when a node needs them, since they exist only inside ComfyUI."""
