"""The compiled back end: a kernel steps all the envs, in the caller's process."""
