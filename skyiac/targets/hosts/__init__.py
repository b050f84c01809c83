"""What the SSH pool and Slurm targets share.

A node here is a folder of an ordinary user, on a machine that other people use too. This package logs in to such
machines and calls the code in `on_node` there. The `local` target reuses the node folder and the validation.
"""
