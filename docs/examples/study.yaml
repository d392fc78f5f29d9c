# griplab study docs/examples/study.yaml
# Each combination of the lists is one cell (training run): here 2 presets x 2 batch sizes x 3 seeds.
name: batch-size
tasks: [cube]
presets: [dyna, td3]
seeds: 3  # 0, 1 and 2. Or a list, such as [10, 11, 12]
steps: 500
settings:  # for every cell
  evaluation.test_episodes: 100
grid:
  td3.batch_size: [128, 256]
