"""The hosts' model classes. An adapter turns batches into windows and holds no model logic."""
