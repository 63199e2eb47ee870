"""Back ends: where the envs of a batch live, and how calls reach them."""
