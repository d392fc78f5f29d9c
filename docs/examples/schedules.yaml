# Copy this file into a workspace and run `griplab up`. Unchanged, it runs on the twin.
# For a physical gripper, change the four marked lines: `rig: twin` to `rig: rig.yaml`, and `nights-on-twin` to
# `nights-on-rig`. A dataset holds the episodes of one rig, so the twin and the gripper need separate datasets.
timezone: UTC  # your time zone, such as Pacific/Auckland or Europe/Paris

schedules:
  nightly:
    cron: "0 1 * * *"  # minute, hour, day, month, weekday. Alternatively: `every: 6h`
    steps:             # each is a flow with its parameters; the first failure ends the run
      - collect:
          task: valve
          rig: twin  # <-
          into: nights-on-twin  # <- grows every night
          episodes: 50
          policy: champion  # of this task and rig; random actions until there is one
      - train-offline:
          datasets: [nights-on-twin]  # <- all episodes collected so far
      - evaluate:  # the policy just trained, in simulation, which costs no robot time
          seed: 1
      - promote:  # compares it with the champion of this rig, and promotes it if it wins
          rig: twin  # <-
