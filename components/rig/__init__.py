"""The gripper: rig file schema, kinematics, simulated twin and drivers."""
