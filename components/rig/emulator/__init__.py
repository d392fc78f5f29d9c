"""Hardware emulator: the twin's physics behind a serial port and a camera stream, to run the driver without a rig."""
