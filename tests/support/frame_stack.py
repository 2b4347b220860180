"""CPython keeps frames in chunks of 16 KB, and unmaps one as soon as it is empty. A loop whose calls cross the end of a
chunk, as deep kernels' do, then spends much of its time in the system."""


def in_one_chunk(function, *args):
    """Its own frame is so large that it gets a chunk with room for all those above it."""
    return function(*args)


in_one_chunk.__code__ = in_one_chunk.__code__.replace(co_stacksize=1 << 16)
