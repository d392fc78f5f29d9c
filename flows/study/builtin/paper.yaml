# The paper's two learners, for as many episodes as its learning curves show, and the presets td3 and dyna.
settings: {evaluation.progress_episodes: 100}
parts:
  - {tasks: [valve, cube], presets: [paper-mfrl, paper-mbrl], seeds: 3}
  # An evaluation starts after the current episode ends, so these step counts are slightly below round numbers.
  - {tasks: valve, presets: td3, seeds: 5, steps: 2000, settings: {evaluation.rounds_end_at: [500, 700, 940, 1500]}}
  - tasks: valve
    presets: dyna
    seeds: [10, 11, 12, 13, 14]  # It was tuned on seeds below 10.
    steps: 3000
    settings: {evaluation.rounds_end_at: [300, 500, 700, 940, 1190, 2000]}
  - &cube {tasks: cube, presets: td3, seeds: 5, steps: 400, settings: {evaluation.rounds_end_at: [100, 196, 296]}}
  - {<<: *cube, presets: dyna, seeds: [25, 26, 27, 28, 29]}  # It was tuned on seeds below 25, and from 100.
