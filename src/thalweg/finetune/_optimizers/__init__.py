"""One ``OptimizerSpec`` for each name of ``--optimizer``, and the learning rate."""
