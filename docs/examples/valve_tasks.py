"""Four custom valve tasks. Copy this file into your workspace and run, e.g., `griplab train valve_tasks:Spin`."""

from griplab.components.tasks.task import Task, ValveTask


class To90(ValveTask):
    """Rotate the valve to 90 degrees from any initial angle."""

    def draw_goal(self, pose, rng):
        return [90.0]


class Hold(ValveTask):
    """Reach the goal and hold it. Each step within tolerance earns the bonus, and the last step determines success."""

    ends_on_success = False
    success_bonus = 50


class Spin(Task):
    """Rotate the valve counterclockwise. The task has no goal, and its return is the total rotation in degrees."""

    object = "valve"
    steps_per_episode = 20

    def judge_step(self, step):
        return step.turn_deg, None


class KeepClose(ValveTask):
    """Rotate the valve to its goal, with a penalty of 0.5 per mm that a fingertip is beyond 60 mm from the hub."""

    def judge_step(self, step):
        reward, success = super().judge_step(step)
        hub_mm = step.after.pose[..., None, :2]
        distances_mm = (step.after.fingertips_mm[..., :2] - hub_mm).norm(dim=-1)
        return reward - 0.5 * (distances_mm - 60).clamp(min=0).sum(dim=-1), success
