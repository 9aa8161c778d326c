"""Finds and reads the rows of a data set, and rewrites other tools' row formats as ours."""
