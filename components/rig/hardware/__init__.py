"""Driver for physical grippers: Dynamixel servos, an overhead camera and the process that supervises them."""
