"""Prints the line to add to a recipe."""

import json
from pathlib import Path

if __name__ == "__main__":
    print(f"code: {json.dumps(str(Path(__file__).with_name('recipe_code.py')))}")
