"""The Slurm target: a task's nodes are one allocation, which a batch job keeps alive."""
