"""What SSH pools and Slurm share: nodes that are folders of an ordinary user, on machines that others use too."""
