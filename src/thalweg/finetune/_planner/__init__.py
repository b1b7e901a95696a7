"""What a run will do and what it will take: the recipe, the placement and the memory estimate."""
