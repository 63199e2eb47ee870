"""The code that runs beside Python envs on every back end: it builds, steps and restores them."""
