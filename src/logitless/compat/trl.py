"""The private parts of TRL that the benchmarks need."""


def log_prob_chunk_size() -> int:
    """Return the columns that TRL's trainers score at a time, or else the number that TRL 1.20 has."""
    from trl.trainer import utils

    return getattr(utils, "_CHUNKED_LOGPROB_CHUNK_SIZE", 32768)
