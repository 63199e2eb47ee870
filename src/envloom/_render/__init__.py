"""Pictures of envs: taking them, and showing them in a terminal, a window or a video."""
