"""Forward and inverse kinematics of a planar gripper."""

import math

import torch
from torch import Tensor

from ..angles import wrap_deg
from .gripper_spec import GripperSpec


class Kinematics:
    """Converts between actions, joint angles and marker poses on the rig `spec`, for any leading batch dimensions."""

    def __init__(self, spec: GripperSpec) -> None:
        self.spec = spec
        joints = spec.joints
        self.bases_mm = torch.tensor([finger.base_mm for finger in spec.fingers], dtype=torch.float32)
        self._base_markers_mm = torch.tensor([finger.marker_mm for finger in spec.fingers], dtype=torch.float32)
        self.low_deg, self.high_deg = torch.tensor([joint.range_deg for joint in joints], dtype=torch.float32).T
        self._origins_mm = self.bases_mm.repeat_interleave(torch.tensor([len(f.joints) for f in spec.fingers]), dim=0)
        # Right-multiplication by this matrix is a cumulative sum along each finger, from its base outward.
        self._cumulative_sum = torch.block_diag(
            *(torch.ones(len(f.joints), len(f.joints)).triu() for f in spec.fingers)
        )
        self._links_mm = torch.tensor([joint.link_mm for joint in joints], dtype=torch.float32)
        self._markers_from_end_mm = torch.tensor(
            [complex(joint.marker.along_mm - joint.link_mm, joint.marker.across_mm) for joint in joints]
        )

    def compute_link_ends_mm(self, joints_deg: Tensor) -> Tensor:
        """Return the x and y of each link's distal end, [..., joints, 2], for `joints_deg` [..., joints]."""
        headings = joints_deg.deg2rad() @ self._cumulative_sum
        x_mm, y_mm = (
            (self._links_mm * headings.cos()) @ self._cumulative_sum,
            (self._links_mm * headings.sin()) @ self._cumulative_sum,
        )
        return torch.stack([x_mm, y_mm], dim=-1) + self._origins_mm

    def sample_link_ends_mm(self, count: int) -> Tensor:
        """Return the link ends [count * joints, 2] of `count` uniformly random configurations, from a fixed seed."""
        actions = torch.rand(count, len(self.spec.joints), generator=torch.Generator().manual_seed(0)) * 2 - 1
        return self.compute_link_ends_mm(self.to_goals_deg(actions)).flatten(0, 1)

    def compute_markers(self, joints_deg: Tensor, object_pose: Tensor) -> Tensor:
        """Return the marker poses [..., markers, 3] for `joints_deg` [..., joints] and `object_pose` [..., 3]."""
        headings_deg = joints_deg @ self._cumulative_sum
        offsets_mm = self._markers_from_end_mm * torch.polar(torch.ones(()), headings_deg.deg2rad())
        positions_mm = self.compute_link_ends_mm(joints_deg) + torch.view_as_real(offsets_mm)
        links = torch.cat([positions_mm, wrap_deg(headings_deg)[..., None]], dim=-1)
        bases = torch.nn.functional.pad(self._base_markers_mm, (0, 1)).expand(*joints_deg.shape[:-1], -1, -1)
        return torch.cat([bases, links, object_pose[..., None, :]], dim=-2)

    def compute_joints_deg(self, markers: Tensor) -> Tensor:
        """Estimate the joint angles [..., joints] from `markers` [..., markers, 3].

        Only the positions are used, since a camera measures them more accurately than the marker angles.
        """
        positions_mm = iter(markers[..., len(self.spec.fingers) :, :2].unbind(-2))
        angles_deg = []
        for finger, origin_mm in zip(self.spec.fingers, self.bases_mm, strict=True):
            previous_deg = torch.zeros(())
            for joint in finger.joints:
                x_mm, y_mm = (next(positions_mm) - origin_mm).unbind(-1)
                heading = torch.atan2(y_mm, x_mm) - math.atan2(joint.marker.across_mm, joint.marker.along_mm)
                center_deg = sum(joint.range_deg) / 2
                angles_deg.append(center_deg + wrap_deg(heading.rad2deg() - previous_deg - center_deg))
                origin_mm = origin_mm + joint.link_mm * torch.stack([heading.cos(), heading.sin()], dim=-1)
                previous_deg = heading.rad2deg()
        return torch.stack(angles_deg, dim=-1)

    def to_goals_deg(self, actions: Tensor) -> Tensor:
        """Convert `actions` [..., joints] in [-1, 1] to joint angles."""
        return self.low_deg + (actions + 1) / 2 * (self.high_deg - self.low_deg)

    def to_actions(self, goals_deg: Tensor) -> Tensor:
        """Convert the joint angles `goals_deg` [..., joints] to actions, without clipping."""
        return (goals_deg - self.low_deg) / (self.high_deg - self.low_deg) * 2 - 1

    def predict_unobstructed_deg(self, joints_deg: Tensor, actions: Tensor) -> Tensor:
        """Return the joint angles after executing `actions` from `joints_deg` without contact."""
        return self.interpolate_move_deg(joints_deg, self.to_goals_deg(actions), torch.ones(()))

    def interpolate_move_deg(self, joints_deg: Tensor, goals_deg: Tensor, time_fractions: Tensor) -> Tensor:
        """Return the joint angles of a contact-free move to `goals_deg` after `time_fractions` of its timeout."""
        max_travel_deg = self.spec.motion.speed_deg_s * self.spec.motion.timeout_s * time_fractions
        return joints_deg + (goals_deg - joints_deg).clamp(-max_travel_deg, max_travel_deg)

    def mirror_joints_deg(self, joints_deg: Tensor) -> Tensor:
        """Reflect `joints_deg` about x = 0: the fingers swap, and each link's heading h becomes 180 - h."""
        fingers = joints_deg.split([len(finger.joints) for finger in self.spec.fingers], dim=-1)
        return 180 * (self._cumulative_sum.sum(dim=0) == 1) - torch.cat(fingers[::-1], dim=-1)
