#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=30
#SBATCH --signal=SIGUSR1@5
#SBATCH --output=job.out
srun python fit.py
