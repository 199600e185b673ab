"""`incremental=True`: a run folder remembers the files that were read, and each run reads the new ones.

history     the list of files in the run folder
naming      gives each file its name in that list
own_files   finds the run's own output among those files
planning    compares that list with the files that are there now
reader      reads the increments one after another, each with the source's ordinary reader
"""
