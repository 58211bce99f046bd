name: ${hydra:job.name}
hydra:
  job:
    name: train
