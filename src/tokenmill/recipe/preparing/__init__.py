"""`prepare_recipe`: making a recipe's caches, with the jobs that users can call themselves."""
