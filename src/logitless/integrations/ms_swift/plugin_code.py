"""The file that `--external_plugins` names. ms-swift runs it in each process, and puts its folder on `sys.path`."""

from logitless.integrations.ms_swift import install

install()
