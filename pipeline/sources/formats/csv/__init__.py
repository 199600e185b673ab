"""This package reads CSV. Only `source` is imported before a run opens, because the others need pyarrow.

source         the options
format         surveys the files, then reads them as one table, using the rest
layout         how a file was saved: its delimiter, quoting and column names
header         which of the first rows are titles, the header or data
quoting        where records and cells end
grid           splits a run of records into columns of text
column_types   infers each column's type, and converts its cells
numbers        decimal marks and digit groups
"""
