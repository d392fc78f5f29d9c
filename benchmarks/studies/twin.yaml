# dyna, the model-free baseline td3, and ablations of model rollouts and bfloat16. Seeds from 100 are reserved for tuning.
settings: {evaluation.progress_episodes: 0, evaluation.rounds: 1}
parts:
  - {tasks: valve, presets: dyna, seeds: [10, 11, 12, 13, 14, 15, 16, 17, 18, 19]}
  - {tasks: cube, presets: [dyna, td3], seeds: [10, 11, 12, 13, 14]}
  - {tasks: valve, presets: td3, steps: [1200, 2500], seeds: [10, 11, 12]}
  - {tasks: valve, presets: dyna, seeds: [10, 11, 12, 13, 14], variants: {no model rollouts: {imagination.share: 0}}}
  - {tasks: [valve, cube], presets: dyna, seeds: [10, 11, 12, 13, 14], variants: {float32: {compute.bfloat16: false}}}
