"""Time, memory and error of logitless, beside the peers that are installed."""
