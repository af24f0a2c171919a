"""Packs a stream one window at a time. Each window is planned like a small dataset.

Each shard is read by one rank. All ranks learn the lengths of its samples, so every rank can work
out what to read next and can make the same plan. The ranks then send each sample to the rank that
trains on it.

The stages, in order:

1. ``opening`` and ``huggingface`` describe the user's dataset in the terms of ``shards``.
2. ``division`` compares the ranks' streams, and ``peek`` reads the first rows.
3. ``mixer`` decides what to read, and ``workers`` has each ``reader`` read it into a ``buffer``.
4. ``sample_queue`` orders the samples, and ``next_window`` has the planner take a window from them.
5. ``stream_pass`` repeats stages 3 and 4 in the background, and ``source`` serves the loader.

The words that these modules use:

component
    One of the streams that a mixture takes rows from. A stream that mixes nothing has one.
shard
    Stored rows that can be read without any other rows. Shards do not depend on the ranks.
block
    Consecutive stored rows of a shard, which go through the user's functions together. Nothing is
    buffered between two blocks, so reading can start again at any block.
draw
    One row that a mixture takes from a component. The mixture's weights apply to draws. A later
    filter or batched map may turn a draw into no row or into several rows.
repetition
    One reading of all the shards of a component. An epoch may have several.
partition
    The rows that some ranks see of a stream which was divided before the loader got it. A whole
    stream has one partition, which all ranks see.
reader
    A process that reads shards: a worker, or a rank that has no workers.
peek
    The first rows of each component, which are read for the loader's checks and kept for the pass.
buffer
    The samples that have been read from one shard and are not in an earlier window.
window
    The samples that are planned together, which are the first samples of every buffer.
cursor
    The saved position of a window, from which the window can be read again.
"""
