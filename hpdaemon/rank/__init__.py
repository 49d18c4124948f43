"""What runs inside a rank without being asked: the monitor thread, stacks and the flight recorder."""
