# dyna with its default settings on third-party Gymnasium tasks:
# PYTHONPATH=benchmarks griplab study benchmarks/studies/gym.yaml
seeds: [5]  # Seeds below 5 and from 100 are reserved for tuning.
settings: {evaluation.progress_episodes: 0, evaluation.rounds: 1}
parts:
  - {tasks: "gym:Pendulum-v1", steps: 3000}
  - {tasks: "gym:InvertedPendulum-v5", steps: 4000}
  - {tasks: "gym:Reacher-v5", steps: 5000}
  - {tasks: "gym:dclaw:DClawTurn-v0", steps: 12000}
