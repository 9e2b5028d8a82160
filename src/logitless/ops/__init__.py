"""The public functions and the one engine behind them."""
