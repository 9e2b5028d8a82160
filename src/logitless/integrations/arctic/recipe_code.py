"""The file for a recipe's `code:` line. ArcticTraining puts its folder on `sys.path`, so it has one to itself."""

from logitless.integrations.arctic import install

install()
