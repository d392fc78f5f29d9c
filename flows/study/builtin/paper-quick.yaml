# A short version of the study `paper`. The paper's learners get 5 % of their episodes, so expect low scores.
seeds: 2
settings: {evaluation.rounds: 3, evaluation.test_episodes: 50}
parts:
  - {tasks: valve, presets: [paper-mfrl, paper-mbrl], episodes: 50, settings: {exploration.warmup_episodes: 25}}
  - {tasks: cube, presets: [paper-mfrl, paper-mbrl], episodes: 200, settings: {exploration.warmup_episodes: 25}}
  - {tasks: valve, presets: [td3, dyna], steps: 600}
  - {tasks: cube, presets: [td3, dyna], steps: 200}
