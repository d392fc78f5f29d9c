# Stable-Baselines3 and SBX baselines, compared with the dyna and td3 presets:
# PYTHONPATH=benchmarks:docs/examples griplab study benchmarks/studies/peers.yaml
name: peers
tasks: [valve]
seeds: 5
parts:
  - presets: [dyna, td3]
  - steps: 12000
    settings: {exploration.warmup_steps: 200, evaluation.rounds: 6, evaluation.progress_episodes: 100}
    variants:
      Stable-Baselines3 SAC: {learner: "sb3_sac:SAC"}
      SBX SAC: {learner: "peers:JaxSAC"}
      SBX TD3: {learner: "peers:JaxTD3"}
