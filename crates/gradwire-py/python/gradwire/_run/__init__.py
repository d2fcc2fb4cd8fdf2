"""`gradwire run`: does what `compress` does to each model of a script that does not call it.

The command puts `boot/` on the path of each Python that it starts. The `sitecustomize` there waits
until the process makes a process group, and only then imports `job`.
"""
