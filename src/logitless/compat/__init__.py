"""Other libraries' private names, each with a safe answer for when it is missing."""
