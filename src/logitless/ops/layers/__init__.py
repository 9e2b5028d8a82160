"""The decoder's layers as autograd ops."""
