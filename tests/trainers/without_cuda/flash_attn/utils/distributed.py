from torch.distributed.nn.functional import all_gather  # noqa: F401
