"""Frame input and output: video files, cameras, image sequences and TIFF stacks."""
