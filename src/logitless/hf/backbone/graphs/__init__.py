"""Replaying the decoder's forward and backward as CUDA graphs, for batches of any length.

A small step leaves the GPU idle while Python launches thousands of short kernels. A graph launches them all at once,
but always the same ones, on the same addresses. So:

    buckets.py     a batch becomes one flat row of a round length, described by one table on the device
    frozen.py      all that a graph takes for granted is noted, and compared before each replay
    rehearsal.py   one watched pass shows whether the decoder does anything that a graph cannot repeat
    recording.py   a bucket's two graphs, checked against an eager pass, behind one autograd node
    pool.py        the memory that all graphs share, and every call of CUDA
    replay.py      the choice on each call: replay, record, or run eagerly and say why
"""
