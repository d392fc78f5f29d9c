<!-- Three fingers that hang over a three-armed valve. Each swings around the valve, and bends away from it. -->
<mujoco model="claw">
  <default>
    <geom friction="0.5" rgba="0.2 0.22 0.26 1"/>
    <default class="finger">
      <joint damping="0.12" armature="0.002" frictionloss="0.005"/>
      <position kp="4" forcerange="-0.8 0.8"/>
      <!-- Fingers collide with each other and with the valve. -->
      <geom type="capsule" contype="1" conaffinity="3"/>
    </default>
    <default class="valve">
      <geom type="capsule" size="0.012" mass="0.02" contype="2" conaffinity="0" rgba="0.9 0.9 0.88 1"/>
    </default>
    <default class="frame">
      <geom contype="4" conaffinity="0"/>
    </default>
  </default>
  <worldbody>
    <geom name="table" class="frame" type="plane" size="0 0 0.05" rgba="0.82 0.8 0.76 1"/>
    <geom name="pedestal" class="frame" type="cylinder" fromto="0 0 0 0 0 0.04" size="0.018"/>
    <body name="palm" pos="0 0 0.2">
      <geom class="frame" type="cylinder" pos="0 0 0.016" size="0.06 0.004" rgba="0.55 0.58 0.62 1"/>
      <body name="upper1" pos="0.04 0 0" euler="0 0 0" childclass="finger">
        <joint name="swing1" axis="1 0 0" range="-35 35"/>
        <geom fromto="0 0 -0.004 0 0 -0.05" size="0.013" mass="0.05"/>
        <body name="lower1" pos="0 0 -0.055">
          <joint name="bend1" axis="0 -1 0" range="-20 60"/>
          <geom fromto="0 0 0 0 0 -0.1" size="0.009" mass="0.02" rgba="0.2 0.5 0.85 1"/>
        </body>
      </body>
      <body name="upper2" pos="-0.02 0.034641 0" euler="0 0 120" childclass="finger">
        <joint name="swing2" axis="1 0 0" range="-35 35"/>
        <geom fromto="0 0 -0.004 0 0 -0.05" size="0.013" mass="0.05"/>
        <body name="lower2" pos="0 0 -0.055">
          <joint name="bend2" axis="0 -1 0" range="-20 60"/>
          <geom fromto="0 0 0 0 0 -0.1" size="0.009" mass="0.02" rgba="0.2 0.5 0.85 1"/>
        </body>
      </body>
      <body name="upper3" pos="-0.02 -0.034641 0" euler="0 0 240" childclass="finger">
        <joint name="swing3" axis="1 0 0" range="-35 35"/>
        <geom fromto="0 0 -0.004 0 0 -0.05" size="0.013" mass="0.05"/>
        <body name="lower3" pos="0 0 -0.055">
          <joint name="bend3" axis="0 -1 0" range="-20 60"/>
          <geom fromto="0 0 0 0 0 -0.1" size="0.009" mass="0.02" rgba="0.2 0.5 0.85 1"/>
        </body>
      </body>
    </body>
    <body name="valve" pos="0 0 0.056" childclass="valve">
      <joint name="valve" axis="0 0 1" damping="0.02" armature="0.0005" frictionloss="0.005"/>
      <geom fromto="0 0 0 0.06 0 0" rgba="0.95 0.55 0.15 1"/>
      <geom fromto="0 0 0 -0.03 0.0519615 0"/>
      <geom fromto="0 0 0 -0.03 -0.0519615 0"/>
    </body>
  </worldbody>
  <actuator>
    <position class="finger" joint="swing1"/>
    <position class="finger" joint="bend1"/>
    <position class="finger" joint="swing2"/>
    <position class="finger" joint="bend2"/>
    <position class="finger" joint="swing3"/>
    <position class="finger" joint="bend3"/>
  </actuator>
</mujoco>
