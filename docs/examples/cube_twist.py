"""A custom task. Copy this file into your workspace and run `griplab train cube_twist:CubeTwist`."""

from griplab.components.angles import wrap_deg
from griplab.components.tasks.task import Task


class CubeTwist(Task):
    """Rotate the cube by 15 to 40 degrees in either direction, regardless of its position."""

    object = "cube"
    steps_per_episode = 5
    tolerance = 5.0

    def draw_goal(self, pose, rng):
        return [rng.choice([-1, 1]) * rng.uniform(15, 40)]

    def achieved(self, pose):
        return pose[..., 2:]  # A pose is x_mm, y_mm, angle_deg.

    def offset(self, achieved, goal):
        return wrap_deg(goal - achieved)

    def reward(self, error, success):
        return 200 * success - 2 * error

    def mirror_goal(self, goal):  # Optional: enables mirror augmentation.
        return -goal
