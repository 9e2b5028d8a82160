"""Encode each format of document as samples."""
