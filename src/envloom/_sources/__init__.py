"""Where envs come from: names, factories and the old Gym API."""
