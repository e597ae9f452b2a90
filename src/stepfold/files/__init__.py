"""Model files: write a target's stages as ordinary ones, and run anyone's as torch modules."""
