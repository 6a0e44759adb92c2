"""Machines that a team already has, reached through a shell: a Slurm cluster, or hosts with only SSH."""
