"""`sources.rejected`: the source records that an earlier run set aside.

lists       the lines of a run's lists that a checkpoint covers
stored_run  what a checkpoint says of the run's sources and stages
reopening   opens that run's sources again, and checks that they are the same
rereading   reads one source's records again
source      the declaration and its reader
"""
