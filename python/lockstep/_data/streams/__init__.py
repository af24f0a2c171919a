"""Packs a stream a window at a time. Each window is planned like a small dataset.

stream
    A mixture of sources. One that mixes nothing has a single source.
shard
    Stored rows that can be read apart from all others. Shards do not depend on the ranks.
block
    Consecutive stored rows of a shard, which go through the user's functions together. Nothing is
    buffered between blocks, so reading can start again at any of them.
draw
    One row that a mixture takes from a source. Later functions may turn it into none or several.
part
    What some ranks see of a stream that was divided before it came here. Otherwise there is one.
peek
    The first rows of each source, which are read for the loader's checks and kept for the pass.
reader
    A process that reads shards: a worker, or a rank that has no workers.
run
    The rows that have been read from a shard, and are not in an earlier window.
window
    The samples that are planned together: the first ones of every run.

Each shard is read by one rank. All ranks learn its samples' lengths, and so all can work out what
to read next, and the plan. Then they send each sample to the rank that trains on it.
"""
