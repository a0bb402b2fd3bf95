"""One loop for every model: strategies, checkpoints and summaries."""
