<!-- A three-joint arm whose forearm ends in a rounded pusher. With all joints at zero, it is stretched along +x. -->
<mujoco model="arm">
  <default>
    <joint axis="0 1 0" damping="0.6" armature="0.01" frictionloss="0.02"/>
    <position kp="30" forcerange="-2.5 2.5"/>
    <geom type="capsule" friction="0.4" rgba="0.2 0.22 0.26 1"/>
  </default>
  <worldbody>
    <geom name="table" type="plane" size="0 0 0.05" rgba="0.82 0.8 0.76 1"/>
    <body name="base">
      <geom type="cylinder" fromto="0 0 0 0 0 0.06" size="0.035" rgba="0.55 0.58 0.62 1"/>
      <body name="turret" pos="0 0 0.12">
        <joint name="pan" axis="0 0 1" range="-90 90"/>
        <geom fromto="0 0 -0.035 0 0 0" size="0.022" mass="0.1"/>
        <body name="upper_arm">
          <joint name="shoulder" range="-90 20"/>
          <geom fromto="0 0 0 0.24 0 0" size="0.014" mass="0.08"/>
          <body name="forearm" pos="0.24 0 0">
            <joint name="elbow" range="0 160"/>
            <geom name="pusher" fromto="0 0 0 0.22 0 0" size="0.01" mass="0.04" rgba="0.2 0.5 0.85 1"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="pan"/>
    <position joint="shoulder"/>
    <position joint="elbow"/>
  </actuator>
</mujoco>
