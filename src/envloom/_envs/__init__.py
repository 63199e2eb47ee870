"""Where envs come from: names, factories, the old Gym API, Atari and Procgen."""
