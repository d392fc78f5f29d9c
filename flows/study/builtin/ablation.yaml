# An ablation from paper-mbrl to dyna, one change at a time. It also tests whether low exploration noise causes failure.
seeds: 3
settings: {evaluation.rounds: 1}
parts:
  - tasks: valve
    presets: paper-mbrl
    steps: 500
    variants:
      0 short warm-up: &warm-up
        exploration.warmup_steps: 40
        exploration.warmup_episodes: 0
      1 wide exploration: &exploration
        <<: *warm-up
        exploration.noise: 0.3
        imagination.noise: 0.5
      2 real steps too: &real
        <<: *exploration
        imagination.share: 0.4
        imagination.real_first: 0
        imagination.after_steps: 350
      3 features: &features
        <<: *real
        view: joints
      4 tuned TD3: &td3
        <<: *features
        td3.updates_per_step: 20
        td3.hidden: [128, 128]
        td3.actor_norm: layer
        td3.critic_norm: layer
        td3.batch_size: 128
        td3.actor_learning_rate: 0.001
        td3.discount: null
        td3.reward_scale: null
        td3.tau: 0.03
        td3.target_noise: 0.1
        td3.averaging: 0.8
        td3.saturation_penalty: 0.001
      5 new goals and mirror: &replay
        <<: *td3
        replay.capacity: 1000000
        replay.new_goal_share: 0.3
        replay.mirror: true
      6 shaping: &shaping
        <<: *replay
        td3.shaping: true
      7 tuned model: &model
        <<: *shaping
        model.updates_per_step: 6
        model.mixture: joint
        model.predicts: difference
        model.hidden: [96, 96, 96]
        model.batch_size: 128
        model.learning_rate: 0.003
        model.weight_decay: 0.4
        model.mean_error_weight: 2
        model.averaging: 0.9
        imagination.rollouts_per_step: 100
        imagination.length: 3
        imagination.capacity: 20000
        imagination.average_members: false
      8 look-ahead, little noise: &look-ahead
        <<: *model
        look_ahead.candidates: 64
        look_ahead.outcomes: members
        look_ahead.curiosity: 0
        look_ahead.trust: 1
        exploration.noise: 0.05
      9 curiosity and every outcome: &curiosity
        <<: *look-ahead
        look_ahead.candidates: 32
        look_ahead.outcomes: components
        look_ahead.curiosity: 0.5
        look_ahead.trust: 0.3
        exploration.noise: 0.1
      10 one network for both fingers:  # This is dyna.
        <<: *curiosity
        model.by_finger: null
        model.tells_mirror: true
        model.hidden: [64, 64, 64]
        model.updates_per_step: 16
        model.weight_decay: 0.2
        imagination.steps_at_once: 5
      like 8, imagined steps only:
        <<: *look-ahead
        imagination.share: 1
        imagination.after_steps: 0
  # On the cube, the paper's model-free learner makes measurable progress within a small budget.
  - {tasks: cube, presets: paper-mfrl, steps: 2000, settings: {exploration.warmup_episodes: 50}}
  - tasks: cube
    presets: paper-mbrl
    steps: 2000
    settings: {exploration.warmup_episodes: 50}
    variants:
      as written:
      wide on the rig: {exploration.noise: 0.5}
      wide in the model: {imagination.noise: 0.5}
